"""Reads the saved state of torchdata's StatefulDataLoader, and works out what a resumed run makes of it."""

from dataclasses import dataclass
from typing import Any, Literal

from rlguard.events import Reason


def batches_served(state: dict[str, Any]) -> Any:
    if "_snapshot" in state:  # the loader has workers
        return state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"]
    return state.get("_num_yielded")


def is_used_up(state: dict[str, Any], step: int, per_epoch: int) -> bool:
    """Return whether it was saved on an epoch's last step, before the loader had noticed its end."""
    is_at_the_end = per_epoch > 0 and not step % per_epoch and batches_served(state) == per_epoch
    return is_at_the_end and not state.get("_iterator_finished")


@dataclass
class Plan:
    """How the resumed run goes through its data. Rows are those of one loader, of which there are `loaders`."""

    step: int
    epochs: int
    rows: int
    batch_size: int
    setting: str
    """The name of the batch size."""
    loaders: int = 1
    ends_with: Literal["steps", "epochs", "either"] = "either"
    """The loop ends when it has run out of these."""


def has_another_batch_size(state: dict[str, Any] | None, batch_size: int | None) -> bool:
    return state is not None and batch_size is not None and _batch_size(state) not in (None, batch_size)


def place(state: dict[str, Any] | None, plan: Plan) -> dict[str, Any]:
    """Return the fields of a Resume on rows that repeat or are skipped. The state is None if there is none."""
    per_epoch = plan.rows // plan.batch_size
    if not per_epoch or plan.step >= per_epoch * plan.epochs:
        return {}
    if state is None:
        why = Reason("the loader's state was not loaded, so the epoch starts again", "restore the checkpoint's data.pt")
        return {"repeated_rows": plan.step % per_epoch * plan.batch_size * plan.loaders, "why_elsewhere": why}
    if (old_size := _batch_size(state)) is None:
        return {}
    served, has_ended = batches_served(state), state.get("_iterator_finished")
    if old_size == plan.batch_size:
        return {} if has_ended else _with_another_dataset(served, per_epoch, plan)
    starts_afresh = has_ended or (plan.ends_with != "epochs" and not plan.step % per_epoch)
    rest = per_epoch if starts_afresh else max(plan.rows - served * old_size, 0) // plan.batch_size
    left = {
        "steps": per_epoch * plan.epochs - plan.step,
        "epochs": rest + (plan.epochs - plan.step // per_epoch - 1) * per_epoch,
    }
    steps_left = left.get(plan.ends_with, min(left.values()))
    owed = plan.epochs * (plan.rows - plan.rows % old_size) - plan.step * old_size
    surplus = steps_left * plan.batch_size - owed
    if abs(surplus) < max(plan.rows % plan.batch_size, plan.rows % old_size) * plan.epochs + 1:  # an epoch's remainder
        return {}
    old, new = old_size * plan.loaders, plan.batch_size * plan.loaders
    cause = f"its steps took {old} rows each, and are now counted as if they had taken {new}"
    why = Reason(cause, f"resume with {plan.setting}={old}")
    return {"repeated_rows" if surplus > 0 else "skipped_rows": abs(surplus) * plan.loaders, "why_elsewhere": why}


def _batch_size(state: dict[str, Any]) -> int | None:
    sampler = state.get("_snapshot", {}).get("_main_snapshot", state)
    samples, batches = (
        (sampler.get("_sampler_iter_state") or {}).get("samples_yielded"),
        sampler.get("_sampler_iter_yielded"),
    )
    return samples // batches if samples and batches and not samples % batches else None


def _with_another_dataset(served: int, per_epoch: int, plan: Plan) -> dict[str, Any]:
    """The state has no size of the dataset. Another shows only if the epochs no longer end at the same steps."""
    expected = (plan.step - 1) % per_epoch + 1
    if served == expected:
        return {}
    cause = (
        f"it was {served} batches into an epoch, and with the present dataset step {plan.step} is {expected} into one"
    )
    why = Reason(cause, "resume with the dataset that it was made with")
    kind = "skipped_rows" if served > expected else "repeated_rows"
    return {kind: abs(served - expected) * plan.batch_size * plan.loaders, "why_elsewhere": why}
