"""Saves the rows behind a finding, with their text. docs/team.md gives the format.

Each process has a file for each rule, so nothing is locked.
"""

import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rlguard.core import settings, signals
from rlguard.core.channel import Channel
from rlguard.events import Event, Rollouts, Source, Tokens, Trajectories
from rlguard.output import log, record
from rlguard.rules.base import Fault

FOLDER = "evidence"
LIMIT = 5_000_000
"""Bytes for each rule. The ranks of a job share it."""
_LEAST = 200_000
LONGEST_TEXT = 16_000
"""Characters. Two such texts fit into the least share, whatever their script."""
_COLUMNS = (
    "step",
    "rank",
    "source_row",
    "group",
    "prompt",
    "text",
    "reward",
    "non_finite_reward",
    "rewards_by_function",
)


class _File:
    def __init__(self, folder: str, rule: str) -> None:
        self.name = f"{FOLDER}/{rule.replace('/', '.')}.{os.getpid()}-{os.urandom(4).hex()}.jsonl"
        self.folder, self.path, self.rule = folder, os.path.join(folder, self.name), rule
        self.size, self.full = 0, False
        self.rows = record.Tally(self.note, growth=1.05)

    def note(self, rows: int) -> None:
        if settings.active and settings.active.log_dir == self.folder:
            record.write("evidence", rule=self.rule, file=self.name, rows=rows, full=self.full)

    def append(self, lines: Iterable[bytes], limit: int) -> None:
        kept, size = [], self.size
        for line in lines:
            if (size := size + len(line)) > limit:
                self.full = True
                break
            kept.append(line)
        if kept:
            self._write(b"".join(kept))
            self.rows.add(len(kept))
        if self.full:
            self.note(self.rows.count)

    def _write(self, data: bytes) -> None:
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        try:
            with open(self.path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(data)
        except OSError:
            with signals.suppress(OSError):  # no reader opens a file with a torn line, or with none
                os.truncate(self.path, self.size) if self.size else os.remove(self.path)
            raise
        self.size += len(data)


_files: dict[tuple[int, str, str], _File] = {}


def warn_if_homeless() -> None:
    if settings.active and settings.active.evidence and not settings.active.log_dir:
        log.notice("no evidence is saved, as there is no log folder; set RLGUARD_LOG_DIR, or log_dir=")


def save(fault: Fault, finding: str, event: Event | None, source: Source | None, channel: Channel) -> None:
    """Save the fault's rows. This never raises, as the finding may be about to stop the run."""
    folder = settings.active.log_dir if settings.active else None
    warn_if_homeless()
    if folder is None:
        return
    key = os.getpid(), folder, fault.rule.name
    file = _files.get(key) or _files.setdefault(key, _File(folder, fault.rule.name))
    try:
        rank, of_a_dataset = channel.rank(), fault.of_dataset is not None
        if file.full or (rank and of_a_dataset):  # every rank has the same dataset
            return
        own = map(source, fault.rows or [0]) if source else rows_of(event, fault.rows, rank)
        rows = fault.samples or fault.examples or own
        limit = LIMIT if of_a_dataset else max(LIMIT // channel.size(), _LEAST)
        file.append((_line(fault.rule.name, finding, {"rank": rank, **row}) for row in rows if row), limit)
    except OSError as error:
        signals.pass_on(error)
        reason = error.strerror or type(error).__name__
        text = f"cannot save evidence in {folder} ({reason}); the guards stay on, but its files will lack rows"
        log.notice(text, about=folder)
    except Exception as error:
        signals.pass_on(error)
        file.full = True
        log.notice(f"no more evidence is saved for {fault.rule.name}: {log.describe_bug(error)}")


def decode(tokenizer: Any, ids: Iterable[int] | None) -> str | None:
    """An id that the tokenizer lacks shows as a number."""
    if ids is None:
        return None
    tokenizer, ids = getattr(tokenizer, "tokenizer", tokenizer), [int(each) for each in ids]
    if tokenizer is None:
        return " ".join(map(str, ids))
    runs = itertools.groupby(ids, range(len(tokenizer)).__contains__)
    return "".join(
        tokenizer.decode(list(run), clean_up_tokenization_spaces=False)
        if known
        else "".join(f"<{each}>" for each in run)
        for known, run in runs
    )


def as_text(value: object) -> str:
    if isinstance(value, Mapping):
        value = "\n".join(f"{name}: {as_text(cell)}" for name, cell in value.items())
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_plain)
    half = LONGEST_TEXT // 2
    return (
        text
        if len(text) <= LONGEST_TEXT
        else f"{text[:half]} [{len(text) - 2 * half} characters left out] {text[-half:]}"
    )


def reset() -> None:
    for file in _files.values():
        file.rows.restart()
    _files.clear()


def rows_of(event: Event | None, rows: Sequence[int], rank: int | None) -> Iterator[dict[str, Any]]:
    """Give the columns of these rows, or without any of the whole batch. A rank has the text of only its own."""
    if not isinstance(event, (Tokens, Rollouts, Trajectories)):
        return
    for row in rows or range(event.size or 0):
        if event.ranks and rank not in (None, event.ranks[row]):
            continue
        found: dict[str, Any] = {
            "step": event.step,
            "source_row": event.source_rows[row] if event.source_rows else None,
            "text": decode(event.tokenizer, event.ids[row] if event.ids else None),
        }
        if isinstance(event, Rollouts):
            scores = {name: _number(each[row]) for name, each in (event.rewards_by_function or {}).items()}
            prompt = decode(event.tokenizer, event.prompt_ids[row] if event.prompt_ids else None)
            found |= {
                "group": str(event.groups[row]) if event.groups else None,
                "prompt": prompt,
                "reward": event.rewards[row],
            }
            found["rewards_by_function"] = scores or None
        yield found


def _line(rule: str, finding: str, row: Mapping[str, Any]) -> bytes:
    """Return the row as strict JSON, in which each column has one type."""
    cells = {"rule": rule, "finding": finding} | {name: row.get(name) for name in _COLUMNS}
    cells |= {name: as_text(row[name]) for name in ("prompt", "text") if row.get(name) is not None}
    if (reward := row.get("reward")) is not None:
        cells |= {"reward": _number(reward), "non_finite_reward": None if math.isfinite(reward) else str(float(reward))}
    return (json.dumps(cells, ensure_ascii=False) + "\n").encode(errors="replace")


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _plain(value: Any) -> object:
    """Stand in for a value that JSON cannot hold, such as an image."""
    return value.tolist() if hasattr(value, "tolist") else f"<{type(value).__name__}>"
