"""Shows one fault from before, during and after a run of real TRL, and ends with the page. None raises an error."""

import contextlib
import re
import shutil
import sys
import textwrap
from pathlib import Path

from integrations import proof


def cut_pairs(folder):
    from integrations.trl import rig

    cut = rig.pair(chosen=rig.LONG + " left", rejected=rig.LONG + " right")
    rig.training("DPO", [cut] * 6 + [rig.pair("Which door?"), rig.pair("Which way?")], max_length=32)()


def nan_gradient(folder):
    from integrations.trl import rig

    texts = [{"text": f"Door {number} is on the left"} for number in range(8)]
    run = rig.training("SFT", texts, model=rig.spoiled(3), max_steps=10)()
    return f"{run.weights.isnan().float().mean():.0%} of the weights are NaN"


def collapse(folder):
    from integrations.trl import doors

    saves = {"output_dir": folder, "save_strategy": "steps", "save_steps": 20, "save_total_limit": 2}
    doors.trainer(doors.right, falls_at=50, max_steps=80, learning_rate=1e-3, **saves).train()
    return "left on disk: " + ", ".join(sorted(path.name for path in Path(folder).glob("checkpoint-*")))


TRAININGS = {each.__name__: each for each in (cut_pairs, nan_gradient, collapse)}
"""None of them knows of rlguard."""


def python(*arguments):
    done = proof.python(*arguments, variables={"RLGUARD": ""})
    if "Traceback" in done.stderr:
        sys.exit(done.stderr)
    return done


def train(name, folder, *rlguard):
    """`rlguard` is the command to put in front."""
    guard = ["-m", "rlguard", *rlguard, "--", sys.executable] if rlguard else []
    return python(*guard, "-m", "integrations.demo", name, folder)


def compare(name, folder, *options):
    print(f"  unguarded:   {train(name, folder / 'unguarded').stdout.strip()}", flush=True)
    guarded = train(name, folder / "saves", "run", *options)
    print(f"  rlguard run: {guarded.stdout.strip()}\n")
    return guarded


def show(text):
    print(textwrap.indent(text.strip("\n"), "    "), flush=True)


def main(folder):
    print("1. Before: 6 of 8 DPO pairs differ only past max_length. `rlguard check -- COMMAND` says:\n", flush=True)
    show(train("cut_pairs", folder, "check").stdout)

    print("\n2. During: one gradient is NaN, in step 3 of 10 of an SFT run.\n", flush=True)
    show(re.search(r"rlguard\[.*\n(?:  .*\n)+", compare("nan_gradient", folder).stderr)[0])

    print("\n3. After: GRPO learns, a wrong schedule ruins it in step 50, and rotation keeps two saves.\n", flush=True)
    compare("collapse", folder, "--log-dir", folder / "doors")
    blocks = python("-m", "rlguard", "report", folder / "doors").stdout.split("\n\n")
    show("\n\n".join([*blocks[:2], *(block for block in blocks if block.startswith("collapse"))]))

    made = python("-m", "rlguard", "report", folder / "doors", "--html", folder / "run.html")
    if made.returncode:
        sys.exit(made.stderr)
    print(f"\nThe whole run on one page: {(folder / 'run.html').as_uri()}")


if __name__ == "__main__":
    if sys.argv[1:]:
        with contextlib.redirect_stdout(sys.stderr):
            outcome = TRAININGS[sys.argv[1]](sys.argv[2])
        print(outcome)
    else:
        shutil.rmtree(proof.ROOT / "demo", ignore_errors=True)
        main(proof.ROOT / "demo")
