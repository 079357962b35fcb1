"""What an adapter must deliver on a small healthy run. Each framework's test_conformance.py lists its trainers.

The public fields of Setup, Tokens, Rollouts and Step are those that docs/own-rules.md promises. A table adds the events
and fields that only rlguard's own rules read.
"""

import contextlib
import dataclasses
from collections import Counter
from pathlib import Path
from unittest import mock

from torch.optim.optimizer import register_optimizer_step_post_hook

from integrations import proof, team
from rlguard.core.run import Run

OFFLINE = ("datasets", "batches", "steps")
ONLINE = ("datasets", "batches", "generation", "rewards", "steps")

EVERY_TRAINER = {
    "Setup": "model trainable has_adapter shared_with_reference",
    "Tokens": "adds_bos chat_template",
    "Step": "",
    "Weights": "role occasion finite moved steps skipped bad_update any_gradient highest_rate full_rate_steps adam",
}
"""Where the models are in workers, the Setup with these fields and the Weights come from there."""
EVERY_RL_LOOP = {"EarlyRollouts": "rewards groups baseline", "Rollouts": "baseline kl_in_reward names"}


@dataclasses.dataclass
class Trainer:
    action: object
    """It makes a healthy run in this process, and returns what was trained."""
    events: list
    """Each table names kinds of events that must come, with fields that one of them must have. No other kind may."""
    steps: int = 2
    watched: tuple = OFFLINE
    verdict: str = "clean"
    lacking: tuple = ()
    """The documented fields that this trainer, or its stand-in here, does not give."""


def assert_conforms(framework, trainer):
    with _events() as fields, _optimizers() as optimizers, proof.printing() as printed:
        result, logs = team.run(trainer.action, plugins=str(Path(__file__).with_name("spy.py")))
    if isinstance(result, proof.Crash):
        raise result.error
    assert proof.bits(result) == proof.bits(trainer.action())

    expected = [each for table in (EVERY_TRAINER, *trainer.events) for each in table.items()]
    assert set(fields) == {kind for kind, _ in expected}, set(fields)
    missing = [f"{kind}.{name}" for kind, names in expected for name in names.split() if name not in fields[kind]]
    assert not missing, missing
    kind = "RL" if "rewards" in trainer.watched else "offline"
    team.assert_fields_are_as_documented(logs, framework, kind, trainer.lacking)

    assert [_steps_taken_by(each) for each in optimizers] == [trainer.steps] * len(optimizers) != []
    numbers = Counter(each["number"] for each in team.events(logs, "Step"))
    assert numbers == dict.fromkeys(range(1, trainer.steps + 1), len(optimizers))

    report = team.report_of(logs)
    assert (report["verdict"], tuple(report["watched"])) == (trainer.verdict, trainer.watched), report["unwatched"]
    ending = report["ending"]
    assert ending["kind"] == "finished" and ending["step"] == (ending["steps"] or trainer.steps), ending
    assert not printed and all(each["routine"] for each in report["rules"]), (printed, report["rules"])
    assert any("weights moved" in line for line in report["verified"]), report["verified"]


@contextlib.contextmanager
def _events():
    """Give the fields that have a value, by kind of event. A user's rule would get only the public kinds."""
    fields, emit = {}, Run.emit

    def noting(run, event, *args, **kwargs):
        given = {name for name in event._given if getattr(event, name) is not None}
        fields.setdefault(type(event).__name__, set()).update(given)
        return emit(run, event, *args, **kwargs)

    with mock.patch.object(Run, "emit", noting):
        yield fields


@contextlib.contextmanager
def _optimizers():
    stepped = set()
    with register_optimizer_step_post_hook(lambda optimizer, *_: stepped.add(optimizer)):
        yield stepped


def _steps_taken_by(optimizer):
    """Adam's own count, as DeepSpeed calls step() once for each group of tensors."""
    return max(int(each["step"]) for each in optimizer.state.values())
