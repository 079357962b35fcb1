"""Decides which column plays which role."""

from collections.abc import Sequence

from rlguard.preflight.job import PROMPTS_ONLY, Job
from rlguard.rules.base import quoted
from rlguard.runtime.errors import InputError

_VERL_ANSWERS = ("response", "answer", "completion")


def choose(job: Job, present: Sequence[str]) -> dict[str, str]:
    chosen: dict[str, str] = {}

    def pick(role: str, *usual: str, required: bool = True) -> bool:
        wanted = [job.columns[role]] if role in job.columns else list(usual)
        if found := [name for name in wanted if name in present]:
            chosen[role] = found[0]
        # Passing over a column "Prompt" would give plausible and wrong counts.
        elif required or role in job.columns or any(name.strip().lower() in wanted for name in present):
            raise InputError(
                f"{job.data} has no column {' or '.join(map(repr, wanted))}; it has {quoted(present, 20)}. "
                f"Name the right one with --{role}-key"
            )
        return role in chosen

    if job.target in PROMPTS_ONLY:
        pick("prompt", *["input"] * (job.framework == "openrlhf"), "prompt")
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
    if unused := [role for role, name in job.columns.items() if name not in chosen.values()]:
        raise InputError(f"--{unused[0]}-key does not apply to {job.target} with these columns")
    if len(set(chosen.values())) < len(chosen):
        raise InputError(f"one column cannot have two roles: {chosen}")
    return chosen


def _has_answer_column(job: Job, present: Sequence[str]) -> bool:
    unasked = "text" not in job.columns and "messages" not in present
    return "completion" in job.columns or (unasked and any(name in present for name in _VERL_ANSWERS))
