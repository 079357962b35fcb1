"""Prints what a malformed batch does in each kind of child process. The argument says how rlguard is switched on."""

import json
import sys

import rlguard

MALFORMED = [{"x": 1}, {}]


def outcome(action):
    try:
        action()
    except Exception as error:
        return [isinstance(error, rlguard.GuardError), getattr(error, "rule", None), "key 'x' differs" in str(error)]
    return None


def load(rows, context):
    from torch.utils.data import DataLoader
    from verl.utils.dataset.rl_dataset import collate_fn

    return list(DataLoader(rows, len(rows), num_workers=1, collate_fn=collate_fn, multiprocessing_context=context))


def collate_in_map(row):
    from verl.utils.dataset.rl_dataset import collate_fn

    collate_fn([])  # passes only where the setting empty-batch=warn has arrived
    collate_fn(MALFORMED)


if __name__ == "__main__":
    if sys.argv[1] == "install":
        rlguard.install(rules={"empty-batch": "warn"}, log_dir=sys.argv[2])
    from datasets import Dataset

    outcomes = {
        context: outcome(lambda context=context: load(MALFORMED, context))
        for context in ("fork", "spawn", "forkserver")
    }
    outcomes["map"] = outcome(lambda: Dataset.from_dict({"a": [1, 2]}).map(collate_in_map, num_proc=2))
    print(json.dumps(outcomes))
