"""Trains a tiny model with real TRL twice, without and with RLGUARD=1, on three faults that raise no error."""

import contextlib
import json
import math
import re
import sys

from integrations import proof

WIDTH = 32


def train():
    """Knows nothing of rlguard."""
    from integrations.trl import rig

    cut = rig.pair(chosen=rig.LONG + " left", rejected=rig.LONG + " right")
    pairs = [cut] * 6 + [rig.pair("Which door?"), rig.pair("Which way?")]
    with contextlib.redirect_stdout(sys.stderr):
        dpo = rig.training(
            "DPO", pairs, max_length=32, max_steps=40, learning_rate=0.03, per_device_train_batch_size=1
        )()
        rloo = rig.scored("RLOO", [math.inf, *[1.0, 2.0, 3.0] * 2, 0.0], per_device_train_batch_size=8)()
        texts = [{"text": f"Door {number} is on the left"} for number in range(8)]
        sft = rig.training("SFT", texts, model=rig.spoiled(3), max_steps=10)()
    last = dpo.losses[-8:]
    return {
        "DPO: 6 of 8 pairs differ only past max_length": {
            "pairs trained on": dpo.rows,
            "mean loss of the last 8 steps": f"{sum(last) / len(last):.3f}",
            "of those, stuck at ln 2": sum(abs(loss - math.log(2)) < 1e-3 for loss in last),
        },
        "RLOO: one reward is infinite": {
            "logged loss": f"{rloo.losses[0]:.1f}",
            "weights that are NaN": f"{rloo.weights.isnan().float().mean():.0%}",
        },
        "SFT: one gradient is NaN, in step 3 of 10": {
            "logged loss at the end": f"{sft.losses[-1]:.1f}",
            "weights that are NaN": f"{sft.weights.isnan().float().mean():.0%}",
        },
    }


def run(switch):
    print(f"Training with RLGUARD={switch} ...", flush=True)
    done = proof.python("-m", "integrations.demo", "train", variables={"RLGUARD": switch})
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1]), re.findall(r"rlguard\[.*\n(?:  .*\n)+", done.stderr)


def show():
    (bare, _), (guarded, messages) = run(0), run(1)
    for (title, figures), message in zip(bare.items(), messages, strict=True):
        print(f"\n{title}\n{'':<{WIDTH + 2}}{'unguarded':>10}{'guarded':>10}")
        for name, value in figures.items():
            print(f"  {name:<{WIDTH}}{value:>10}{guarded[title][name]:>10}")
        print(f"\n{message}", end="")


if __name__ == "__main__":
    if sys.argv[1:] == ["train"]:
        print(json.dumps(train()))
    else:
        show()
