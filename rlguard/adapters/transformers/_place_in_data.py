"""Compares a resumed Trainer's place in the data with its checkpoint's.

The trainer works the place out from the step alone, under the present settings. The state has the old one, in epochs.
"""

import math
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from rlguard.adapters.torch import _files
from rlguard.events import Reason

_MOST_ACCUMULATED = 4096


@dataclass
class Epoch:
    steps: int
    micro_batches: int


def fields(trainer: Any, folder: str, old: dict[str, Any], epoch: Epoch) -> dict[str, Any]:
    """Return the fields of a Resume. `old` is the checkpoint's state."""
    args, step, was_at = trainer.args, old["global_step"], old.get("epoch")
    if args.ignore_data_skip or not was_at or not isinstance(trainer.train_dataset, Sized):
        return {}
    old_ranks = max(sum(name.startswith("rng_state_") for name in _files.listed(folder)), 1)
    old_micro, micro = (old.get("train_batch_size") or 0) * old_ranks, trainer._train_batch_size * args.world_size
    is_set_alike = old_micro == micro and args.max_steps <= 0 and old.get("num_train_epochs")
    is_at = _place(step, epoch.micro_batches, args.gradient_accumulation_steps, epoch.steps)
    if math.isclose(is_at, was_at) or (is_set_alike and old.get("max_steps") == epoch.steps * old["num_train_epochs"]):
        return {}
    rows = len(trainer.train_dataset)
    accumulated = _old_accumulation(step, was_at, epoch.micro_batches * micro, old_micro)
    batches_done = was_at * epoch.micro_batches
    if accumulated is None and not math.isclose(batches_done, round(batches_done)):
        return _in_a_new_order(trainer, rows, was_at, is_at)
    batch = micro * args.gradient_accumulation_steps
    cause = f"it was {was_at:.3g} epochs in, and step {step} is now {is_at:.3g} epochs in"
    if accumulated is None:
        # It may have had another dataset. An earlier resume under transformers 4 can also have moved it.
        why = Reason(cause, "resume with its dataset and its batch size, if you have changed either")
    else:
        cause += f": its steps took {accumulated * old_micro} rows, not {batch}, or it had another dataset"
        why = Reason(cause, f"resume with its dataset, and {accumulated * old_micro} rows for each step")
    # A last batch that is not full makes the two differ a little, also where the step takes as many rows.
    off = round(abs(is_at - was_at) * rows) if accumulated is None or accumulated * old_micro != batch else 0
    kind = "skipped_rows" if is_at > was_at else "repeated_rows"
    return {kind: off, "is_estimated": accumulated is None, "why_elsewhere": why}


def under_another_shuffle(trainer: Any, shuffled_as: int, epoch: Epoch) -> dict[str, Any]:
    """Return the fields of a Resume, if the rest of the epoch comes in the order of epoch number `shuffled_as`."""
    args, rows = trainer.args, len(trainer.train_dataset)
    is_at = _place(trainer.state.global_step, epoch.micro_batches, args.gradient_accumulation_steps, epoch.steps)
    if args.ignore_data_skip or shuffled_as == math.floor(is_at):
        return {}
    cause = f"the trainer shuffles the rest of epoch {math.floor(is_at) + 1} as it did epoch {shuffled_as + 1}"
    why = Reason(cause, "resume from the end of an epoch, or upgrade transformers and accelerate")
    off = round(is_at % 1 * (1 - is_at % 1) * rows)
    return {"skipped_rows": off, "repeated_rows": off, "is_estimated": True, "why_elsewhere": why}


def _place(step: int, micro_batches: int, accumulated: int, steps_per_epoch: int) -> float:
    whole, rest = divmod(step, steps_per_epoch)
    return whole + rest * accumulated / micro_batches


def _old_accumulation(step: int, was_at: float, samples: int, old_micro: int) -> int | None:
    """Return the accumulation under which the present dataset gives the old place, if there is one."""
    if not old_micro:
        return None
    lengths = {max(samples // old_micro, 1), -(-samples // old_micro)}
    for accumulated in range(1, _MOST_ACCUMULATED):
        for length in lengths:
            if math.isclose(_place(step, length, accumulated, -(-length // accumulated)), was_at):
                return accumulated
    return None


def _in_a_new_order(trainer: Any, rows: int, was_at: float, is_at: float) -> dict[str, Any]:
    """Another number of rows is shuffled in another way, so the rest of the epoch is a new sample."""
    cause = f"it was {was_at:.3g} epochs in, which no batch size gives with the present {rows} rows"
    why = Reason(f"{cause}, so the dataset has changed", "resume with the dataset that it was made with")
    done, passed_over = was_at % 1, is_at % 1
    is_shuffled = getattr(trainer.args, "train_sampling_strategy", "random") != "sequential"
    whole = math.floor(is_at) - math.floor(was_at)
    if whole or not is_shuffled:
        off = round(abs(is_at - was_at) * rows)
        return {"skipped_rows" if is_at > was_at else "repeated_rows": off, "is_estimated": True, "why_elsewhere": why}
    counts = {"repeated_rows": (1 - passed_over) * done, "skipped_rows": passed_over * (1 - done)}
    return {name: round(share * rows) for name, share in counts.items()} | {"is_estimated": True, "why_elsewhere": why}
