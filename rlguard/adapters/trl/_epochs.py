"""What the number of training rows means for a run of transformers' Trainer."""

import json
import math
from pathlib import Path
from typing import Any

from rlguard.core import signals


def steps_in_one(args: Any, rows: int) -> int:
    return max(math.ceil(_batches(args, rows) / args.gradient_accumulation_steps), 1)


def would_grow(args: Any, rows: int, fewer: int) -> bool:
    """Return whether a fixed max_steps would pass over the data more often, if it had `fewer` rows."""
    return bool(steps_in_one(args, fewer) < min(args.max_steps, steps_in_one(args, rows)))


def fit(args: Any, rows: int, state_file: Path) -> bool:
    """Return whether a run on so many rows would be at the checkpoint's epoch after the checkpoint's step."""
    with signals.suppress(ValueError, KeyError):  # the trainer is about to report a file that is torn
        state, batches = json.loads(state_file.read_bytes()), _batches(args, rows)
        epochs, steps = divmod(state["global_step"], steps_in_one(args, rows))
        expected = epochs + steps * args.gradient_accumulation_steps / max(batches, 1)
        return math.isclose(state["epoch"] or 0.0, expected, rel_tol=1e-12)
    return False


def _batches(args: Any, rows: int) -> int:
    batches = rows / (args.train_batch_size * args.world_size)
    return int(math.floor(batches) if args.dataloader_drop_last else math.ceil(batches))
