import re
from collections.abc import Iterator, Sequence

from rlguard.events import Answer, Dataset, Reason
from rlguard.rules.base import Fault, Rule, Share, quoted
from rlguard.rules.data import in_dataset

RULE = Rule("template-mismatch", "warn", "datasets", "The tokens that carry loss are not the row's answer")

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


def longer_prompt(surplus: str) -> Reason:
    return Reason(
        f"the generation prompt ends with {quoted([surplus])}, which a finished turn lacks, and the answer is found "
        "by the prompt's length",
        "take that out of the chat template's generation prompt",
    )


@RULE.on(Dataset, needs=["answers"])
def check(dataset: Dataset) -> Iterator[Fault]:
    wrong: dict[int, Answer] = {}
    for answer in dataset.answers:
        if not _is_taught(answer):
            wrong.setdefault(answer.row, answer)
    if wrong:
        tried, reason = len({answer.row for answer in dataset.answers}), next(iter(wrong.values())).why_not()
        what = f"in {len(wrong)} of {tried} rows that were tried, the answer's start carries no loss"
        is_slight = reason is MERGED and 2 * sum(map(_loses_half, wrong.values())) < len(wrong)
        yield in_dataset.fault(RULE, dataset, what, reason, list(wrong), routine=is_slight)


def in_pieces(rows: Sequence[int], size: int, cause: str, fix: str, *, fatal: bool) -> Fault:
    return Fault(
        RULE,
        what="valid chats cannot be rendered in pieces with this chat template",
        rows=rows,
        of_dataset=Share(size),
        cause=cause,
        fix=fix,
        default="raise" if fatal else "warn",
    )


def _is_taught(answer: Answer) -> bool:
    heads = (_TAGS.sub("", _squeezed(text))[:_HEAD] for text in answer.texts)
    return all(head not in _squeezed(answer.rendered) or head in _squeezed(answer.taught) for head in heads)


def _loses_half(answer: Answer) -> bool:
    text = _squeezed(re.sub(r"<[^<>]{1,40}>$", "", answer.texts[-1]))
    return text[len(text) // 2 :][:_HEAD] not in _squeezed(answer.taught)


def _squeezed(text: str) -> str:
    return "".join(text.split())
