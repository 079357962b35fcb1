"""A transformers.Trainer without TRL. As a program, it trains on prompts that leave no room for their answers."""

import copy
import sys
import tempfile

import torch
import transformers

from integrations import proof, tools


def rows(triples=None, *, start="", end="<|im_end|>", labelled=True):
    """Tokenise chats by hand, and cut them at the limit."""
    encode, made = proof.tokenizer().encode, []
    for prompt, answer, _ in triples or tools.triples():
        asked, told = (
            encode(f"{start}<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"),
            encode(answer + end),
        )
        labels = {"labels": ([-100] * len(asked) + told)[: tools.LIMIT]} if labelled else {}
        made.append({"input_ids": (asked + told)[: tools.LIMIT], **labels})
    return made


def language_model():
    return transformers.AutoModelForCausalLM.from_pretrained(proof.model_folder())


def training(dataset, model=language_model, *, cls=transformers.Trainer, given=None, **settings):
    """Return an action for integrations.proof, which gives the weights. `given` has more of the trainer's arguments."""

    def action():
        transformers.set_seed(0)
        quiet = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        sizes = {"per_device_train_batch_size": 2, "num_train_epochs": 1, "learning_rate": 1e-3, "logging_steps": 1}
        args = transformers.TrainingArguments(tempfile.mkdtemp(dir=proof.SCRATCH.name), **quiet | sizes | settings)
        padding = transformers.DataCollatorForSeq2Seq(proof.tokenizer())
        parts = {"processing_class": proof.tokenizer(), "data_collator": padding} | (given or {})
        trainer = cls(model=model(), args=args, train_dataset=copy.deepcopy(dataset), **parts)
        trainer.train()
        return torch.cat([each.detach().flatten() for each in trainer.model.parameters()])

    return action


if __name__ == "__main__":
    try:
        training(rows(tools.triples(long_prompts=1)))()
    finally:
        assert "trl" not in sys.modules
