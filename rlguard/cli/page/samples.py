"""Reads the first rows of each finding's evidence."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rlguard.cli import _records
from rlguard.cli._job import Job
from rlguard.core import signals
from rlguard.output import evidence

SHOWN = 8
_MOST = 200
_LONGEST = 2000
_FACTS = {"step": "step", "rank": "rank", "source_row": "dataset row", "reward": "reward"}


class Sample(NamedTuple):
    facts: str
    prompt: str
    text: str


def by_finding(job: Job, folder: Path) -> dict[str, list[Sample]]:
    """A record may come from anywhere, so it cannot bring a file from outside its folder onto the page."""
    found: dict[str, list[Sample]] = {}
    room = _MOST
    for _, name in sorted(job.evidence):
        for row in _rows(Path(name), folder):
            identity = str(row.get("finding"))
            if room and identity in job.findings and len(found.setdefault(identity, [])) < SHOWN:
                found[identity].append(_sample(row))
                room -= 1
    return found


def _rows(path: Path, folder: Path) -> Iterator[dict[str, Any]]:
    with signals.suppress(OSError, ValueError, RuntimeError):
        path = path.resolve()
        if path.parent.name == evidence.FOLDER and path.is_relative_to(folder.resolve()) and path.is_file():
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                for line in _records.lines_of(file):
                    with signals.suppress(ValueError, RecursionError):
                        if isinstance(row := json.loads(line), dict):
                            yield row


def _sample(row: dict[str, Any]) -> Sample:
    facts = {label: row.get(key) for key, label in _FACTS.items()}
    facts["reward"] = row.get("non_finite_reward") or row.get("reward")
    if isinstance(scores := row.get("rewards_by_function"), dict):
        facts |= {f"{name}:": score for name, score in scores.items()}
    shown = (
        f"{label} {value:.3g}" if type(value) is float else f"{label} {value}"
        for label, value in facts.items()
        if value is not None
    )
    return Sample(", ".join(shown), _cut(row.get("prompt")), _cut(row.get("text")))


def _cut(value: object) -> str:
    text, half = "" if value is None else str(value), _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[:half]} [the middle is left out] {text[-half:]}"
