import re
from collections.abc import Callable, Iterator, Sequence

from rlguard.events import Answer, Dataset, Reason
from rlguard.rules.base import Fault, Rule, Share, quoted
from rlguard.rules.data import in_dataset
from rlguard.rules.tokens import chats

RULE = Rule("template-mismatch", "warn", "datasets", "The text that is taught is not what the row says")

_HEAD = 32
"""The characters that are looked for at each end of a turn. A template may rewrite what lies between."""
_TELLING = 12
"""A shorter text may stand in an answer by chance."""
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
    "the chat template's {% generation %} block does not cover the whole answer", "move that mark in the chat template"
)
REWRITTEN = Reason(
    "the chat template renders the earlier turns differently once the answer follows them",
    "use a chat template that leaves earlier turns as they are",
)
IN_THE_ANSWER = Reason(
    "the answer itself holds turns of other roles, and all of it is taught", "end the answer before them, or mask them"
)
_NULLS = "a tool has another tool's arguments, as nulls"
_FILLED_IN = Reason(
    "the table gives all calls the same keys, and fills those that a call lacks with null",
    "store `tools` and each call's `arguments` as JSON text or a Json feature, or drop the nulls as the rows are read",
)


def longer_prompt(surplus: str) -> Reason:
    return Reason(
        f"the generation prompt ends with {quoted([surplus])}, which a finished turn lacks, and the answer is found "
        "by the prompt's length",
        "take that out of the chat template's generation prompt",
    )


@RULE.on(Dataset, needs=["answers"])
def check(dataset: Dataset) -> Iterator[Fault]:
    """A row is reported for its first flaw, as the others may follow from that."""
    answers, tried = dataset.answers, len({answer.row for answer in dataset.answers})
    owners = chats.tools_by_argument(answer.chat for answer in answers)
    flaws: dict[str, Callable[[Answer], object]] = {
        "the answer's start carries no loss": _lacks_a_start,
        "the model does not get all of the row's turns": _lacks_a_turn,
        "the end of an answer carries no loss": _lacks_an_end,
        "text of the user's or a tool's carries loss": _teaches_another_role,
        _NULLS: lambda answer: _has_foreign_nulls(answer, owners),
    }
    reported: set[int] = set()
    for flaw, has_it in flaws.items():
        wrong = {each.row: each for each in reversed(answers) if each.row not in reported and has_it(each)}
        if not wrong:
            continue
        reported.update(wrong)
        first, what = wrong[min(wrong)], f"in {len(wrong)} of {tried} rows that were tried, {flaw}"
        if has_it is _teaches_another_role:
            reason = _why_another_role(first)
        else:
            reason = _FILLED_IN if flaw == _NULLS else first.why_not()
        is_slight = reason is MERGED and 2 * sum(map(_loses_half, wrong.values())) < len(wrong)
        yield in_dataset.fault(RULE, dataset, what, reason, sorted(wrong), routine=is_slight)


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


def _lacks_a_start(answer: Answer) -> bool:
    begun = (text for text in answer.optional if _is_taught(answer, _end(text)))
    return any(_is_lost(answer, _start(text)) for text in (*answer.texts, *begun))


def _lacks_an_end(answer: Answer) -> bool:
    begun = (text for text in answer.optional if _is_taught(answer, _start(text)))
    return any(_is_lost(answer, _end(text)) for text in (*answer.texts, *begun))


def _lacks_a_turn(answer: Answer) -> bool:
    if answer.seen is None:
        return False
    rendered, seen = _squeezed(answer.rendered), _squeezed(answer.seen)
    texts = (_squeezed(chats.text_of(message)) for message in answer.chat)
    return any(text in rendered and text not in seen for text in texts)


def _teaches_another_role(answer: Answer) -> bool:
    if answer.teaches_all_roles:
        return False
    # Some models end their turn by opening the user's, so that header alone is rightly taught.
    header = _squeezed(answer.users_header)
    if header and any(_squeezed(stretch).partition(header)[2] for stretch in answer.taught):
        return True
    own = _squeezed(" ".join([*answer.texts, *chats.all_that_the_assistant_writes(answer.chat)]))
    others = [_start(chats.text_of(each)) for each in answer.chat if each.get("role") != "assistant"]
    # A prompt that is found by its length may have swallowed the header and the start.
    others += [_end(chats.text_of(each)) for each in answer.chat if each.get("role") == "user"]
    return any(len(text) >= _TELLING and text not in own and _is_taught(answer, text) for text in others)


def _why_another_role(answer: Answer) -> Reason:
    if answer.users_header and any(answer.users_header in text for text in (*answer.texts, *answer.optional)):
        return IN_THE_ANSWER
    return (answer.why_others or answer.why_not)()


def _has_foreign_nulls(answer: Answer, owners: dict[str, set[str]]) -> bool:
    keys = chats.foreign_nulls(answer.chat, answer.tools, owners)
    return any(re.search(rf"{re.escape(key)}\W{{1,6}}(null|None)\b", answer.seen or answer.rendered) for key in keys)


def _start(text: str) -> str:
    return _TAGS.sub("", _squeezed(text))[:_HEAD]


def _end(text: str) -> str:
    """A template may drop the reasoning of an earlier turn, and a framework a stop token that the text ends on."""
    return re.sub(r"(<[^<>]{1,40}>)+$", "", _squeezed(text.rpartition("</think>")[2])[-4 * _HEAD :])[-_HEAD:]


def _is_taught(answer: Answer, text: str) -> bool:
    return len(text) >= _TELLING and text in _squeezed("".join(answer.taught))


def _is_lost(answer: Answer, text: str) -> bool:
    return text in _squeezed(answer.rendered) and text not in _squeezed("".join(answer.taught))


def _loses_half(answer: Answer) -> bool:
    text = _squeezed(re.sub(r"<[^<>]{1,40}>$", "", answer.texts[-1]))
    return text[len(text) // 2 :][:_HEAD] not in _squeezed("".join(answer.taught))


def _squeezed(text: str) -> str:
    return "".join(text.split())
