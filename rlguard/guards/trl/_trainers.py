"""Where TRL's trainers live, and what their guards remember about them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from rlguard.guards._filters import Filtered
from rlguard.runtime.guard import Target

TRAIN = "training set"

filters: "WeakKeyDictionary[Any, dict[str, Filtered]]" = WeakKeyDictionary()
"""For each trainer and set, the filter that TRL ran, so that later findings can give the user's row numbers."""

latest_rewards: "WeakKeyDictionary[Any, list[list[float]]]" = WeakKeyDictionary()
"""By row and function, from when they are gathered until their advantages are checked."""


def stable(name: str, method: str, since: str | None = "0.19") -> Target:
    return Target(f"trl.trainer.{name.lower()}_trainer:{name}Trainer.{method}", since)


def group_trainers(method: str) -> tuple[Target, Target]:
    """Before 0.22, RLOOTrainer was another algorithm's code under the same name."""
    return stable("GRPO", method), stable("RLOO", method, since="0.22")


def moved(module: str, name: str, method: str) -> tuple[Target, Target]:
    """A trainer that went to trl.experimental in 0.26."""
    attribute = f"{module}_trainer:{name}Trainer.{method}"
    return Target(f"trl.trainer.{attribute}", None), Target(f"trl.experimental.{module}.{attribute}", "0.26")


def eval_label(key: str) -> str:
    return "eval set" if key == "eval" else f"eval set {key!r}"


@dataclass
class Split:
    label: str
    dataset: Any
    replace: Callable[[Any], None]
    filtered: Filtered | None

    def source_rows(self, rows: list[int]) -> list[int]:
        known = self.filtered and self.filtered.after is not None and len(self.filtered.after) == len(self.dataset)
        return self.filtered.source_rows(rows) if self.filtered and known else rows


def splits(trainer: Any) -> Iterator[Split]:
    seen = filters.get(trainer, {})
    yield Split(TRAIN, trainer.train_dataset, lambda new: setattr(trainer, "train_dataset", new), seen.get(TRAIN))
    evals = trainer.eval_dataset
    if not isinstance(evals, dict):
        label = eval_label("eval")
        yield Split(label, evals, lambda new: setattr(trainer, "eval_dataset", new), seen.get(label))
        return
    for key, dataset in evals.items():

        def replace(new: Any, key: str = key) -> None:
            trainer.eval_dataset = {**trainer.eval_dataset, key: new}

        yield Split(eval_label(key), dataset, replace, seen.get(eval_label(key)))
