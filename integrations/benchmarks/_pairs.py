"""Makes the preference pairs on which the benchmarks of OpenRLHF run."""

import itertools
import json
import random
import re
from pathlib import Path

from integrations import proof

_ROLES = {"human": "user", "gpt": "assistant", "system": "system"}
CHATS_HELP = "preference pairs in ShareGPT's form, such as data/dpo_en_demo.json of hiyouga/LLaMA-Factory"


def generated(size):
    """Return pairs of random words. Most prompts are short, and about 3% of the pairs collapse at 512 tokens."""
    draws = random.Random(0)
    vocabulary = sorted(proof.tokenizer(proof.SMOL).get_vocab().items(), key=lambda entry: entry[1])
    words = [token[1:] for token, _ in vocabulary if re.fullmatch("\u0120[a-z]{2,}", token)][:3000]

    def text(length):
        return " " + " ".join(draws.choices(words, k=length)) + "."

    return [
        {"prompt": text(int(draws.lognormvariate(4, 1.15)) % 2000)}
        | {side: text(draws.randint(50, 300)) for side in ("chosen", "rejected")}
        for _ in range(size)
    ]


def chats(path, size):
    """Return the file's pairs as whole conversations, repeated if there are too few."""

    def messages(turns):
        return [{"role": _ROLES[turn["from"]], "content": turn["value"]} for turn in turns]

    rows = itertools.islice(itertools.cycle(json.loads(Path(path).read_text())), size)
    return [{side: messages([*row["conversations"], row[side]]) for side in ("chosen", "rejected")} for row in rows]
