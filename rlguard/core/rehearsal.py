"""Under `rlguard check -- COMMAND`, a process notes what it sees, and goes no further than its first backward pass.

It does not end by an exception, as a `finally` block might save a model. It waits to be killed.
"""

import itertools
import json
import os
import sys
import time
from typing import Any, Literal

from rlguard.core import settings
from rlguard.events import Event, Setup, Tokens
from rlguard.output import record

Ending = Literal["step", "stop", "save", "submit"]

_LONGEST_WAIT = 120
"""Seconds, in case the checker itself has been killed."""
MARKER = "checker"
"""A file in the folder, which shows that the checker reads it. Another node has only made a folder of that name."""

_seen: set[str] = set()


def has_seen_a_trainer() -> bool:
    return "trainer" in _seen


def see(event: Event) -> None:
    if isinstance(event, Tokens) or (isinstance(event, Setup) and event.model is not None):
        _seen.add("trainer")
    if isinstance(event, Setup) and event.rows and "plan" not in _seen:
        _note(
            "plan",
            rows=vars(event.rows) | {"lost": dict(event.rows.lost)},
            steps=event.steps,
            batch_size=event.batch_size,
        )
    if isinstance(event, Tokens) and event.ids and event.tokenizer is not None and "example" not in _seen:
        _note("example", pieces=_pieces(event), on_tokens=event.loss_mask is not None)


def end(reason: Ending) -> None:
    """Returns only if this is no rehearsal."""
    if not settings.REHEARSAL_FOLDER:
        return
    try:
        record.settle()
        ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE") or 1
        _note("end", reason=reason, ranks=int(ranks))
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(_LONGEST_WAIT * is_read())
    finally:
        os._exit(1)


def is_read() -> bool:
    """Return whether this is a rehearsal whose notes and record reach the checker."""
    return bool(settings.REHEARSAL_FOLDER) and os.path.exists(os.path.join(settings.REHEARSAL_FOLDER or "", MARKER))


def _pieces(tokens: Tokens) -> list[dict[str, Any]]:
    """Return the first row, in runs of tokens that do and do not carry loss."""
    ids = tokens.ids[0]
    mask = tokens.loss_mask[0] if tokens.loss_mask else [False] * len(ids)
    pieces, known = [], range(len(tokens.tokenizer))
    for loss, run in itertools.groupby(zip(mask, ids, strict=True), lambda pair: pair[0]):
        own = [each for _, each in run]
        text = tokens.tokenizer.decode([each for each in own if each in known], clean_up_tokenization_spaces=False)
        pieces.append({"loss": loss, "tokens": len(own), "text": text})
    return pieces


def _note(kind: str, **fields: object) -> None:
    _seen.add(kind)
    if not is_read():
        return
    rank = os.environ.get("RANK", "0").zfill(6)
    path = os.path.join(settings.REHEARSAL_FOLDER or "", f"{kind}-{rank}-{os.urandom(4).hex()}")
    with open(path, "w") as file:
        json.dump(fields, file)
    os.replace(path, f"{path}.json")
