import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rlguard.rules.base import Fault, Rule, quoted
from rlguard.rules.data.dropped_rows import Reason

RULE = Rule(
    "template-mismatch",
    "warn",
    "datasets",
    summary="The tokens that carry loss are not the row's answer",
    problem="The trainer finds the answer by the prompt's length, but the whole row does not start with that prompt: "
    "the generation prompt has more than a finished turn, chosen and rejected differ before their last turn, or one "
    "token spans the prompt's end. Or verl renders each message alone, and the chat template needs the others.",
    harm="The start of every answer is cut off or masked, so that 'Do not sail' is taught as 'ail'. verl crashes with "
    "a complaint about a chat that is valid.",
    response="Compares a sample of rows with their own answers at the start, and warns. Stops if verl would crash. "
    "Where one token of a longer answer is lost to the prompt, the finding is routine.",
    advice="Use a chat template whose generation prompt is the start of a finished turn, and end a text prompt "
    "without a space.",
    reports=("https://github.com/huggingface/trl/issues/5213", "https://github.com/verl-project/verl/issues/7378"),
)

_HEAD = 32
"""The characters of an answer that are looked for. A template may rewrite what comes later, such as a tool call."""
_TAGS = re.compile(r"^(<[^<>]{1,40}>|\[[A-Z_/]{1,20}\])+")
"""An answer may open with markup that the generation prompt rightly supplies, such as <think>."""

MERGED = Reason(
    "one token spans the prompt's end and the answer's start, and counts as the prompt's",
    "move the space at the prompt's end to the answer's start",
)
OTHER_PROMPT = Reason(
    "chosen and rejected differ before their last turn, and both are cut at the length of chosen's prompt",
    "give both the same turns before the last",
)
MARKED = Reason(
    "the chat template's {% generation %} block starts after the answer does", "move that mark in the chat template"
)
REWRITTEN = Reason(
    "the chat template renders the earlier turns differently once the answer follows them",
    "use a chat template that leaves earlier turns as they are",
)


@dataclass(frozen=True)
class Row:
    number: int
    answers: Sequence[str]
    """As the dataset has them."""
    rendered: str
    """The whole row as the template writes it. What that leaves out is not expected."""
    taught: str
    reason: Callable[[], Reason]

    @property
    def is_taught(self) -> bool:
        heads = (_TAGS.sub("", _squeezed(answer))[:_HEAD] for answer in self.answers)
        return all(head not in _squeezed(self.rendered) or head in _squeezed(self.taught) for head in heads)


def longer_prompt(surplus: str) -> Reason:
    return Reason(
        f"the generation prompt ends with {quoted([surplus])}, which a finished turn lacks, and the answer is found "
        "by the prompt's length",
        "take that out of the chat template's generation prompt",
    )


def check(sample: Sequence[Row], size: int, where: str = "") -> Fault | None:
    if not (wrong := [row for row in sample if not row.is_taught]):
        return None
    reason = wrong[0].reason()
    return Fault(
        RULE,
        what=f"in {len(wrong)} of {len(sample)} rows that were tried, the answer's start carries no loss",
        where=where,
        rows=[row.number for row in wrong],
        dataset_size=size,
        cause=reason.cause,
        fix=reason.fix,
        routine=reason is MERGED and 2 * sum(map(_loses_half, wrong)) < len(wrong),
    )


def in_pieces(rows: Sequence[int], size: int, cause: str, fix: str, *, fatal: bool) -> Fault:
    return Fault(
        RULE,
        what="valid chats cannot be rendered in pieces with this chat template",
        rows=rows,
        dataset_size=size,
        cause=cause,
        fix=fix,
        default="raise" if fatal else "warn",
    )


def _loses_half(row: Row) -> bool:
    answer = _squeezed(re.sub(r"<[^<>]{1,40}>$", "", row.answers[-1]))
    return answer[len(answer) // 2 :][:_HEAD] not in _squeezed(row.taught)


def _squeezed(text: str) -> str:
    return "".join(text.split())
