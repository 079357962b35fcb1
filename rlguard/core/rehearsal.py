"""Under `rlguard check -- COMMAND`, a process notes what it sees, and goes no further than its first backward pass.

It does not end by an exception, as a `finally` block might save a model. It waits to be killed.
"""

import itertools
import json
import math
import os
import sys
import time
from collections.abc import Sequence
from typing import Any, Literal

from rlguard.core import settings
from rlguard.events import Event, Rollouts, Setup, Tokens
from rlguard.output import evidence, record
from rlguard.rules.tokens import sampled

Ending = Literal["step", "stop", "save", "submit"]

_LONGEST_WAIT = 120
"""Seconds, in case the checker itself has been killed."""
_RESPONSES = 4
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
        _note(
            "example",
            pieces=_pieces(event),
            on_tokens=event.loss_mask is not None,
            is_rollout=event.teaches == "rollouts",
        )
    if type(event) is Rollouts and event.rewards and "scores" not in _seen:
        _note("scores", **_scores(event))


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
    """Return the first of the rows with the most turns, in runs of tokens that do and do not carry loss."""
    masks = tokens.loss_mask or [[False] * len(tokens.ids[0])]
    ids, mask = max(zip(tokens.ids, masks, strict=False), key=lambda row: len(list(sampled.stretches(row[1]))))
    pieces, known, turn = [], range(len(tokens.tokenizer)), 0
    for loss, run in itertools.groupby(zip(mask, ids, strict=True), lambda pair: pair[0]):
        own = [each for _, each in run]
        text = tokens.tokenizer.decode([each for each in own if each in known], clean_up_tokenization_spaces=False)
        turn += loss
        pieces.append({"loss": loss, "tokens": len(own), "text": text, "turn": turn})
    return pieces


def _scores(rollouts: Rollouts) -> dict[str, Any]:
    """Return each function's range over the batch, and a few responses from the worst to the best."""
    columns = {"reward": rollouts.rewards, **(rollouts.rewards_by_function or {}), **(rollouts.extra_scores or {})}
    ids, rewards = rollouts.ids or [None] * rollouts.size, rollouts.rewards
    known = [row for row, own in enumerate(ids) if own is not None]
    known.sort(key=lambda row: rewards[row] if math.isfinite(rewards[row]) else -math.inf)
    shown = dict.fromkeys(known[at * (len(known) - 1) // (_RESPONSES - 1)] for at in range(_RESPONSES if known else 0))
    return {
        "size": rollouts.size,
        "functions": {name: _range_of(scores) for name, scores in columns.items()},
        "responses": [
            {
                "text": evidence.decode(rollouts.tokenizer, ids[row]),
                "scores": {name: own[row] if math.isfinite(own[row]) else None for name, own in columns.items()},
            }
            for row in shown
        ],
    }


def _range_of(scores: Sequence[float]) -> dict[str, float] | None:
    finite = [each for each in scores if math.isfinite(each)]
    return {"lowest": min(finite), "mean": sum(finite) / len(finite), "highest": max(finite)} if finite else None


def _note(kind: str, **fields: object) -> None:
    _seen.add(kind)
    if not is_read():
        return
    rank = os.environ.get("RANK", "0").zfill(6)
    path = os.path.join(settings.REHEARSAL_FOLDER or "", f"{kind}-{rank}-{os.urandom(4).hex()}")
    with open(path, "w") as file:
        json.dump(fields, file)
    os.replace(path, f"{path}.json")
