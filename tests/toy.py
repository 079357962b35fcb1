"""A toy framework and its guards, with one target of every kind, for testing the runtime."""

import importlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from rlguard.events import Dataset, EarlyRollouts, Reason, Rollouts
from rlguard.patch.guard import RUN, guard, instance
from rlguard.rules.data import empty_batch, identical_pair, ragged_column
from rlguard.rules.repairs import Remedy

ROOT = Path(__file__).parent.parent
REGISTER = (
    "from rlguard import agent, supported; supported.PACKAGES['toyrl'] = 'tests.toy'; agent.watch.names.add('toyrl')"
)
"""What a new interpreter must run first, with ROOT on its path."""
MODULES = {
    "toyrl": "",
    "toyrl.core": """
        RAN = []

        def total(rows, scale=1):
            "Adds the rows."
            RAN.append(rows)
            return sum(rows) * scale

        async def total_later(rows):
            return sum(rows)

        class Batch:
            def method(self, rows):
                return sum(rows)

            @staticmethod
            def static(rows):
                return sum(rows)

            @classmethod
            def of_class(cls, rows):
                return sum(rows)
        """,
    "toyrl.loop": """
        class Trainer:
            steps = 0

            def step(self, rewards):
                "Two responses for each prompt."
                self.steps += 1
                return [reward - rewards[row ^ 1] for row, reward in enumerate(rewards)]
        """,
    "toyrl.user": "from toyrl.core import total",
}

STUB_TRL = {"trl.trainer.utils": "def pad(tensors, padding_value=0):\n    return max(tensors)\ndef flush_left(): pass"}
"""For the tests that only need some real guard to fire in a new interpreter."""


@guard(
    "toyrl.core:total",
    "toyrl.core:total_later",
    "toyrl.core:Batch.method",
    "toyrl.core:Batch.static",
    "toyrl.core:Batch.of_class",
    rules=[empty_batch.RULE, ragged_column.RULE],
    emits=[Dataset],
    reads=["rows"],
)
def check(call):
    """Raises for [], drops negative rows, warns of a 13, and turns a tuple into a list as routine."""
    rows = call["rows"]
    call.begins(None, "datasets")
    if not rows:
        yield empty_batch.found("a test")
    if isinstance(rows, tuple):
        yield ragged_column.reshaped(["rows"], lambda: call.with_arguments(rows=list(rows)))
    negative = [at for at, row in enumerate(rows) if isinstance(row, int) and row < 0]

    def drop(_):
        return call.with_arguments(rows=[row for at, row in enumerate(rows) if at not in negative])

    pairs = dict.fromkeys(negative, identical_pair.cut("max_length", 8))
    call.emit(Dataset(length=len(rows), identical=pairs), {Remedy.DROP: drop})
    yield RUN
    if 13 in rows:
        call.emit(Dataset(dropped={Reason("a 13", "avoid it"): [0]}))


@guard("toyrl.loop:Trainer.step", emits=[Rollouts, EarlyRollouts], reads=["rewards"], run_of=instance)
def adapter(call):
    rewards = call["rewards"]
    fields = {
        "step": call.instance.steps + 1,
        "rewards": rewards,
        "groups": [row // 2 for row in range(len(rewards))],
        "lengths": lambda: [len(str(reward)) for reward in rewards],
        "source_rows": [100 + row // 2 for row in range(len(rewards))],
        "baseline": "group",
    }

    def leave_out(rows):
        return call.with_arguments(rewards=[0.0 if row in rows else each for row, each in enumerate(rewards)])

    call.emit(EarlyRollouts(**fields), {Remedy.LEAVE_OUT: leave_out})
    yield RUN
    call.emit(Rollouts(**fields, advantages=call.result))


def write_modules(root, modules):
    for name, source in modules.items():
        folder = root
        for part in name.split("."):
            folder = folder / part
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "__init__.py").touch()
        (folder / "__init__.py").write_text(textwrap.dedent(source))
    importlib.invalidate_caches()


def python(code, *, executable=sys.executable, flags=(), cwd=None, **variables):
    variables = {name: str(value) for name, value in variables.items()}
    command = [executable, *flags, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=os.environ | variables, cwd=cwd, capture_output=True, text=True, timeout=120)
    assert "stands down" not in done.stderr, done.stderr
    return done
