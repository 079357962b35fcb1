"""`python -m` this with galore-torch on the path. It prints what a NaN in step 3 leaves on disk."""

import json
import tempfile
from pathlib import Path

from integrations import proof
from integrations.trl import rig
from integrations.trl.test_saves import TEXTS, is_finite_on_disk


def training(folder, *bad_passes):
    optimizer = {"optim": "galore_adamw_layerwise", "optim_target_modules": ["mlp"], "optim_args": "rank=2"}
    saving = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "output_dir": folder}
    return rig.training("SFT", TEXTS, model=rig.spoiled(*bad_passes), max_steps=6, **optimizer, **saving)


def on_disk(folder):
    return {each.name: is_finite_on_disk(each) for each in Path(folder).glob("checkpoint-*")}


if __name__ == "__main__":
    bare, guarded, healthy = (tempfile.mkdtemp(dir=proof.SCRATCH.name) for _ in range(3))
    training(bare, 3)()
    printed = "\n".join(proof.guarded(training(guarded, 3)).printed)
    proof.untouched(training(healthy))
    print(json.dumps([on_disk(bare), on_disk(guarded), printed, proof.summary(training(healthy))]))
