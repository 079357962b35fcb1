"""Decides which column plays which role."""

from collections.abc import Sequence

from rlguard.adapters.datasets._cells import TO_MESSAGES
from rlguard.core.errors import InputError
from rlguard.preflight.job import PROMPTS_ONLY, Job
from rlguard.rules.base import quoted

_VERL_ANSWERS = ("response", "answer", "completion")


def plain(name: str) -> str:
    """Return a column's name without the letter case, spaces and quotes that a spreadsheet or a person may add."""
    return name.strip().strip('"').strip().lower()


def find(wanted: str, present: Sequence[str], data: str) -> str | None:
    """Return the column that is spelt so, or else the only one that is spelt alike."""
    alike = [wanted] if wanted in present else [name for name in present if plain(name) == plain(wanted)]
    if len(alike) > 1:
        raise InputError(f"{data} has the columns {quoted(alike)}, and either could be {wanted!r}; rename one")
    return alike[0] if alike else None


def misspelt(job: Job, roles: dict[str, str]) -> dict[str, str]:
    """Return the chosen columns that were found only by their likeness, each with the name that was looked for."""
    wanted = {name: job.columns.get(role, plain(name)) for role, name in roles.items()}
    return {name: right for name, right in wanted.items() if name != right and name not in job.columns.values()}


def choose(job: Job, columns: Sequence[str]) -> dict[str, str]:
    chosen: dict[str, str] = {}
    present = list(map(plain, columns))

    def pick(role: str, *usual: str, required: bool = True) -> bool:
        wanted = [job.columns[role]] if role in job.columns else list(usual)
        exact = (name for name in wanted if name in columns)
        if found := next(exact, None) or next(filter(None, (find(name, columns, job.data) for name in wanted)), None):
            chosen[role] = found
        elif required or role in job.columns:
            is_sharegpt = "conversations" in present and role == "prompt"
            raise InputError(
                f"{job.data} has no column {' or '.join(map(repr, wanted))}; it has {quoted(columns, 20)}. "
                + (f"If it is in ShareGPT's form, {TO_MESSAGES}. " if is_sharegpt else "")
                + f"Name the right one with --{role}-key"
            )
        return role in chosen

    if job.target in PROMPTS_ONLY:
        pick("prompt", *(["input", "prompt"] if job.framework == "openrlhf" else ["prompt"]))
    elif job.target == "verl-sft" and not _has_answer_column(job, present):
        pick("text", "messages")
    elif job.target == "verl-sft":
        pick("prompt", "prompt", "question")
        pick("completion", *_VERL_ANSWERS)
    elif job.target == "trl-kto" and "chosen" not in job.columns and ("chosen" not in present or "label" in present):
        pick("prompt", "prompt")
        pick("completion", "completion")
        pick("label", "label")
    elif job.target == "openrlhf-sft":
        pick("prompt", *(["input", "prompt", "messages"] if "text" not in job.columns else [job.columns["text"]]))
        pick("completion", "output", "completion", required=not job.chat_template)
    elif job.target != "trl-sft":
        pick("chosen", "chosen")
        pick("rejected", "rejected")
        pick("prompt", "prompt", required=False)
    elif "text" not in job.columns and pick("prompt", "prompt", required="completion" in job.columns):
        pick("completion", "completion")
    else:
        pick("text", "messages", "conversations", "text")
    if unused := [role for role, name in job.columns.items() if plain(name) not in map(plain, chosen.values())]:
        raise InputError(f"--{unused[0]}-key does not apply to {job.target} with these columns")
    if len(set(chosen.values())) < len(chosen):
        raise InputError(f"one column cannot have two roles: {chosen}")
    return chosen


def _has_answer_column(job: Job, present: Sequence[str]) -> bool:
    unasked = "text" not in job.columns and "messages" not in present
    return "completion" in job.columns or (unasked and any(name in present for name in _VERL_ANSWERS))
