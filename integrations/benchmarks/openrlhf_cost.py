"""The pair filter, on generated text of which about 3% collapses at 512 tokens."""

import logging
import random
import re
import threading
from pathlib import Path

import datasets

from integrations import checking, proof
from integrations.benchmarks.ratios import seconds
from integrations.openrlhf import rig

PAIRS = 20_000
TOKENIZERS = {proof.SMOL: 0.20, "google-t5/t5-small": 0.75}


def generated_pairs():
    draws = random.Random(0)
    vocabulary = sorted(proof.tokenizer(proof.SMOL).get_vocab().items(), key=lambda entry: entry[1])
    words = [token[1:] for token, _ in vocabulary if re.fullmatch("\u0120[a-z]{2,}", token)][:3000]

    def text(length):
        return " " + " ".join(draws.choices(words, k=length)) + "."

    # Most prompts are short, and a few fill the budget.
    return [
        rig.pair(
            text(int(draws.lognormvariate(4, 1.15)) % 2000), text(draws.randint(50, 300)), text(draws.randint(50, 300))
        )
        for _ in range(PAIRS)
    ]


def private_megabytes():
    """Without the pages of memory-mapped Arrow files, which the kernel can drop. Linux only."""
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_filter(table, tokenizer):
    """On a warm cache, so that the difference between the two builds is the guards' work alone."""

    def build():
        return rig.pairs(table, 512, tokenizer=tokenizer)

    build()
    bare_time = seconds(build)
    samples, done, runs = [private_megabytes()], threading.Event(), []

    def watch():
        while not done.wait(0.05):
            samples.append(private_megabytes())

    threading.Thread(target=watch, daemon=True).start()
    added = seconds(lambda: runs.append(proof.guarded(build))) - bare_time
    done.set()
    return added, max(*samples, private_megabytes()) - samples[0], runs[0].result


if __name__ == "__main__":
    logging.getLogger("rlguard").setLevel(logging.ERROR)
    folder = Path(proof.SCRATCH.name)
    path = str(checking.write_jsonl(folder / "pairs.jsonl", generated_pairs()))
    small, large = (
        datasets.load_dataset("json", data_files=[path] * copies, split="train", cache_dir=str(folder))
        for copies in (1, 10)
    )
    for name, target in TOKENIZERS.items():
        tokenizer = proof.tokenizer(name)
        bare, truth = rig.pairs(small, 512, tokenizer=tokenizer), []
        reading = seconds(
            lambda bare=bare, truth=truth: truth.extend(rig.is_identical(bare[row]) for row in range(PAIRS))
        )
        kept = [text for text, identical in zip(bare.chosens[:], truth, strict=True) if not identical]
        print(f"{name}: {sum(truth)} of {PAIRS} pairs collapse; reading them all takes {reading:.1f} s")
        for copies, table in ((1, small), (10, large)):
            added, memory, filtered = measure_filter(table, tokenizer)
            ratio = added / (reading * copies)
            exact = len(filtered) == len(kept) * copies and filtered.chosens[-len(kept) :] == kept
            print(
                f"  {len(table):>7} pairs: adds {added:.1f} s, {ratio:.3f}x; target {target:.2f}x: "
                f"{'ok' if ratio <= target else 'MISSED'}; exact: {exact}; extra memory {memory:.0f} MB",
                flush=True,
            )
