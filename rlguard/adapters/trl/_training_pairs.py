"""Holds a preference trainer's training set with and without its identical pairs, and counts its epochs."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rlguard.adapters.datasets import _dropped_pairs, _tables
from rlguard.core import policy, signals
from rlguard.patch.guard import Call, HookBody
from rlguard.rules.base import Fault
from rlguard.rules.data import identical_pair
from rlguard.rules.repairs import Edits, set_attribute


class TrainingPairs:
    def __init__(self, table: Any, identical: list[int], max_steps: int) -> None:
        self.whole = self.held = table
        """`held` is what the trainer was left with."""
        self.dropped: list[int] = []
        self._identical, self._max_steps = identical, max_steps

    def without(self, trainer: Any, rows: Sequence[int]) -> Edits:
        """Describe the change that leaves the trainer with all rows but these."""
        held = self.whole.select(_tables.without(len(self.whole), rows)) if rows else self.whole
        own = [set_attribute(self, "held", held), set_attribute(self, "dropped", list(rows))]
        return [set_attribute(trainer, "train_dataset", held), *own]

    def what_has_counted_them(self, trainer: Any) -> str:
        """Say why the run would no longer be the one that was planned, if the identical pairs were dropped."""
        args, size, kept = trainer.args, len(self.whole), len(self.whole) - len(self._identical)
        if not kept:  # then there is no run to keep
            return ""
        if _would_add_epochs(args, size, kept):
            return f"max_steps={args.max_steps} is fixed, and without them the other pairs would get more epochs"
        shorter = args.max_steps <= 0 and _steps_in_an_epoch(args, kept) < _steps_in_an_epoch(args, size)
        if shorter and trainer.lr_scheduler is not None:
            return "your own scheduler may count on the steps that they fill"
        return ""

    def if_needed_after_all(self, trainer: Any, users_code: Callable[[], str]) -> Fault | None:
        """People also assign a collator, patch the loss or set max_steps once the trainer is built."""
        if not self.dropped or trainer.train_dataset is not self.held:
            return None
        if own := users_code():
            cause = f"your own {own} was set after the trainer was built, and comes after this check"
            return self._put_back(trainer, cause, teaches=True)
        args, sizes = trainer.args, (len(self.whole), len(self.held))
        if args.max_steps == self._max_steps or not _would_add_epochs(args, *sizes):
            return None
        rest_of_whole, rest_of_kept = (args.max_steps % _steps_in_an_epoch(args, size) for size in sizes)
        if rest_of_whole and not rest_of_kept:  # it was worked out from the rows that are left
            return None
        return self._put_back(trainer, self.what_has_counted_them(trainer))

    def as_at_the_checkpoint(self, call: Call, state_file: Path) -> HookBody:
        trainer, size = call.instance, len(self.whole)
        wanted = self._dropped_at(state_file, trainer.args)
        if wanted is None and call.must_repair(identical_pair.RULE):
            return
        # A node that lacks the marker puts the pairs back.
        if wanted == self.dropped and (
            not wanted or call.run.channel.agree(f"resume without {wanted}", policy.PATIENCE)
        ):
            return
        if trainer.train_dataset is not self.held:
            yield identical_pair.cannot_put_back(len(self.dropped)) if self.dropped else None
            return
        if wanted == self.dropped:
            yield self._put_back(trainer, "not every rank can see that the checkpoint was made without them")
            return
        if self.dropped and wanted is None:
            fix = "if the run began without them, resume with RLGUARD_RULES=identical-pair=fix"
            yield self._put_back(trainer, identical_pair.UNKNOWN_CHECKPOINT, fix=fix)
        elif self.dropped:
            made_with = "other rows" if wanted else "them"
            yield self._put_back(trainer, f"the run resumes from a checkpoint that was made with {made_with}")
        if wanted:
            yield identical_pair.dropped_before(wanted, size, lambda: self.without(trainer, wanted))

    def _dropped_at(self, state_file: Path, args: Any) -> list[int] | None:
        """Without a marker, the checkpoint's step and epoch may show how many rows it was made with."""
        size = len(self.whole)
        if (marked := _dropped_pairs.at_checkpoint(state_file, size)) is not None or not self._identical:
            return marked or []
        fitting = [rows for rows in ([], self._identical) if _fits_the_checkpoint(args, size - len(rows), state_file)]
        return fitting[0] if len(fitting) == 1 else None

    def _put_back(self, trainer: Any, cause: str, **wording: Any) -> Fault:
        return identical_pair.needed_after_all(len(self.dropped), cause, lambda: self.without(trainer, ()), **wording)


def _steps_in_an_epoch(args: Any, rows: int) -> int:
    return max(math.ceil(_batches(args, rows) / args.gradient_accumulation_steps), 1)


def _would_add_epochs(args: Any, rows: int, fewer: int) -> bool:
    """Return whether a fixed max_steps would pass over the data more often, if it had `fewer` rows."""
    return bool(_steps_in_an_epoch(args, fewer) < min(args.max_steps, _steps_in_an_epoch(args, rows)))


def _fits_the_checkpoint(args: Any, rows: int, state_file: Path) -> bool:
    """Return whether a run on so many rows would be at the checkpoint's epoch after the checkpoint's step."""
    with signals.suppress(ValueError, KeyError):  # the trainer is about to report a file that is torn
        state, batches = json.loads(state_file.read_bytes()), _batches(args, rows)
        epochs, steps = divmod(state["global_step"], _steps_in_an_epoch(args, rows))
        expected = epochs + steps * args.gradient_accumulation_steps / max(batches, 1)
        return math.isclose(state["epoch"] or 0.0, expected, rel_tol=1e-12)
    return False


def _batches(args: Any, rows: int) -> int:
    batches = rows / (args.train_batch_size * args.world_size)
    return int(math.floor(batches) if args.dataloader_drop_last else math.ceil(batches))
