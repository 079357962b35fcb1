"""Measures all that the guards add to building a RewardDataset, against reading every pair once."""

import argparse
import logging
import os
import statistics
import time
from pathlib import Path

import datasets

import rlguard
from integrations import checking, proof
from integrations.benchmarks import _pairs
from integrations.benchmarks.ratios import seconds
from integrations.openrlhf import rig

TOKENIZERS = {proof.SMOL: 0.20, "google-t5/t5-small": 0.75}
ROUNDS = 3


def cpu_seconds(work):
    return seconds(work, clock=time.process_time)


def measure(label, rows, name, length):
    """Build on a warm cache, so that the two builds differ by the guards' work alone."""
    path = checking.write_jsonl(Path(proof.SCRATCH.name, f"{label}.jsonl"), rows)
    table = datasets.load_dataset("json", data_files=str(path), split="train", cache_dir=proof.SCRATCH.name)
    tokenizer, is_chat = proof.tokenizer(name), "prompt" not in rows[0]
    tokenizer.chat_template = proof.tokenizer(proof.SMOL).chat_template  # T5 has none
    built, truth, rounds = [], [], []

    def build():
        built.append(
            rig.pairs(table, length, tokenizer=tokenizer, chat=is_chat, prompt_key=None if is_chat else "prompt")
        )

    def read(numbers):
        truth.extend(rig.is_identical(built[0][row]) for row in numbers)

    build()
    # Each round reads a part of the rows, so that the machine's drift hits both sides alike.
    for at in range(ROUNDS):
        reading = cpu_seconds(lambda at=at: read(range(len(rows) * at // ROUNDS, len(rows) * (at + 1) // ROUNDS)))
        bare = cpu_seconds(build)
        rlguard.install()
        rounds.append((reading, cpu_seconds(build) - bare))
        rlguard.uninstall()
    reading, added = sum(each for each, _ in rounds), statistics.median(each for _, each in rounds)
    exact = built[-1].chosens[:] == [text for text, same in zip(built[0].chosens[:], truth, strict=True) if not same]
    print(
        f"{name}, {len(rows)} {label}, of which {sum(truth)} collapse: adds {added:.2f} s "
        f"to {reading:.1f} s of reading, {added / reading:.3f}x; target {TOKENIZERS[name]:.2f}x: "
        f"{'ok' if added / reading <= TOKENIZERS[name] else 'MISSED'}; exact: {exact}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", nargs="?", help=_pairs.CHATS_HELP)
    parser.add_argument("--pairs", type=int, default=2000)
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--tokenizer", choices=TOKENIZERS)
    args = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    logging.getLogger("rlguard").setLevel(logging.ERROR)
    datasets.disable_progress_bars()
    for name in [args.tokenizer] if args.tokenizer else TOKENIZERS:
        measure("generated pairs", _pairs.generated(args.pairs), name, args.max_length)
        if args.chats:
            measure("real chats", _pairs.chats(args.chats, args.pairs), name, args.max_length)
