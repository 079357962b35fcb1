"""A message about tokens tells a user of TRL's to change these."""

RESIZE = {
    "resize": "call model.resize_token_embeddings(len(tokenizer)) before you build the trainer",
    "train_embedding": 'with a LoraConfig, add modules_to_save=["embed_tokens", "lm_head"]',
}
