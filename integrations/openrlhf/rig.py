"""OpenRLHF's real datasets."""

from types import SimpleNamespace

import openrlhf.datasets
from datasets import Dataset
from openrlhf.datasets import RewardDataset, SFTDataset

from integrations import proof

VERSION = proof.version("openrlhf")
DOTTED = VERSION >= (0, 10, 4)
MAX_LEN = "--data.max_len" if DOTTED else "--max_len"
HAS_KTO = hasattr(openrlhf.datasets, "UnpairedPreferenceDataset")
LONG = " over the time" * 20


def strategy(model=None, **keys):
    data = SimpleNamespace(**keys)
    args = (
        SimpleNamespace(data=data, model=SimpleNamespace(**model or {}))
        if DOTTED
        else SimpleNamespace(**keys, **model or {})
    )
    return SimpleNamespace(args=args, is_rank_0=lambda: False)


def table(rows):
    return Dataset.from_list(rows) if isinstance(rows, list) else rows


def pair(prompt="Which way?", chosen=" left", rejected=" right", **more):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **more}


def pairs(
    rows, length=32, *, tokenizer=None, chat=False, prompt_key="prompt", cls=RewardDataset, model=None, **options
):
    keys = strategy(
        model, prompt_key=prompt_key, chosen_key="chosen", rejected_key="rejected", apply_chat_template=chat
    )
    return cls(table(rows), tokenizer or proof.tokenizer(), length, keys, **{"num_processors": None} | options)


def sft(rows, length=32, *, chat=False, output_key="output", cls=SFTDataset, **options):
    keys = strategy(input_key="input", output_key=output_key, apply_chat_template=chat)
    return cls(table(rows), proof.tokenizer(), length, keys, num_processors=None, **options)


def unpaired(rows):
    keys = strategy(input_key="input", output_key="output", label_key="label")
    return openrlhf.datasets.UnpairedPreferenceDataset(table(rows), proof.tokenizer(), 32, keys, num_processors=None)


def items(dataset):
    return [dataset[row] for row in range(len(dataset))]


def is_identical(item):
    return item[0].equal(item[2]) and item[1].equal(item[3])
