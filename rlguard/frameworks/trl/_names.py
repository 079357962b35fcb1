"""What a message about tokens tells a user of TRL's to change."""

RESIZE = {"resize": "call model.resize_token_embeddings(len(tokenizer)) before you build the trainer"}
