"""Drops a dataset's identical pairs, and leaves a marker beside the run's checkpoints that says which they were.

A resumed run finds its place in the data by counting rows, so it needs exactly the rows that it had before.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlguard.core import signals
from rlguard.events import Dataset, Reason
from rlguard.output import log
from rlguard.patch.call import Call
from rlguard.rules.repairs import Plan, Remedy

_PREFIX = "_rlguard_dropped_pairs_"
"""transformers does not upload a file whose name starts with an underscore."""
_TAIL = 2**16
"""Bytes. A file of torch's ends on the checksums of its tensors, and a trainer's state on its latest numbers."""


def emit(call: Call, pairs: Dataset, drop: Plan | None) -> bool:
    """Return whether the pairs were dropped. If no row is then left, the rules hear of that too."""
    if not call.emit(pairs, {Remedy.DROP: lambda _: drop()} if drop else {}):
        return False
    if len(pairs.identical) == pairs.length:
        groups: dict[Reason, list[int]] = {}
        for row, reason in pairs.identical.items():
            groups.setdefault(reason, []).append(row)
        kept = {name: getattr(pairs, name) for name in ("label", "numbering", "length", "is_needed")}
        call.emit(Dataset(**kept, dropped=groups, dropped_by_rlguard=True))
    return True


def leave_marker(state_file: Path, size: int, rows: Sequence[int]) -> None:
    """Note that the checkpoint which holds this file was made without these rows of `size`."""
    dropped = {"size": size, "rows": list(rows)}
    marker = state_file.parent.parent / f"{_PREFIX}{zlib.crc32(json.dumps(dropped).encode()):08x}.json"
    draft = marker.with_suffix(f".{os.urandom(4).hex()}")
    try:
        checkpoints = _read(marker).get("checkpoints", {}) | {state_file.parent.name: _fingerprint(state_file)}
        draft.write_text(json.dumps(dropped | {"checkpoints": checkpoints}))
        draft.replace(marker)
    except OSError as error:
        signals.pass_on(error)
        log.notice(f"cannot note the dropped pairs in {marker.parent} ({error.strerror}); a resume may not know them")


def at_checkpoint(state_file: Path, size: int) -> list[int] | None:
    """Return the rows of `size` that the checkpoint was made without, or None if no marker says so.

    A later run may have overwritten a checkpoint of the same name, so its content decides.
    """
    with signals.suppress(OSError):
        for marker in map(_read, state_file.parent.parent.glob(f"{_PREFIX}*.json")):
            if marker.get("size") == size and _fingerprint(state_file) in marker["checkpoints"].values():
                return list(marker["rows"])
    return None


def _read(marker: Path) -> dict[str, Any]:
    with signals.suppress(FileNotFoundError, ValueError):
        return dict(json.loads(marker.read_bytes()))
    return {}


def _fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL, 0))
        return hashlib.sha256(file.read()).hexdigest()[:16]
