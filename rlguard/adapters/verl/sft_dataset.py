"""Rows of verl's supervised datasets that are too long, or have nothing to learn from."""

from collections.abc import Iterator
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _long_rows, _sources
from rlguard.adapters.transformers import _vocabulary
from rlguard.adapters.verl import _sft, _trainer
from rlguard.adapters.verl._names import DIES_ON_IT
from rlguard.core import signals
from rlguard.patch.call import Call
from rlguard.patch.guard import RUN, HookBody, guard, instance
from rlguard.rules.base import Fault, quoted
from rlguard.rules.data import malformed_row
from rlguard.rules.tokens import cut_text, no_loss_tokens, stop_token

_SETTING = "data.max_length"


@guard(
    *_sft.CONSTRUCTORS,
    rules=[no_loss_tokens.RULE, cut_text.RULE, stop_token.RULE, malformed_row.RULE],
    run_of=instance,
    users_code=lambda call: _callers.first_override(call.instance, ("__init__",), "verl"),
)
def survey(call: Call) -> HookBody:
    yield RUN
    dataset = call.instance
    if not _sft.is_surveyed(dataset):
        return
    size, setting = len(dataset), f"{_SETTING}={dataset.max_length}"
    yield _numbered(dataset, _malformed(call))
    found = _too_long(dataset)
    refuses = dataset.truncation == "error"
    unanswered = _unanswered(dataset)
    filled = (
        [] if refuses else [row for row in found.rows if row not in unanswered and not dataset[row]["loss_mask"].any()]
    )
    yield _numbered(dataset, _without_loss(unanswered, filled, size, setting, found.complete))
    if refuses:
        effect = DIES_ON_IT
    else:
        # Without padding, verl cuts the end whichever side is asked for.
        start = dataset.truncation == "left" and getattr(dataset, "pad_mode", "") != "no_padding"
        effect = f"verl cuts off their {'start' if start else 'end'}"
    limit = cut_text.Limit(dataset.max_length, setting, effect, f"raise {_SETTING}, or remove these rows")
    rows = found.rows if refuses else sorted(set(found.rows) - {*filled, *unanswered})
    fatal = refuses and _trainer.reads_every_row(call)
    yield _numbered(dataset, cut_text.in_dataset("row", rows, size, limit, complete=found.complete, fatal=fatal))
    if not refuses and len(found.rows) == size and rows and not any(_keeps_a_stop(dataset, row) for row in rows):
        yield stop_token.all_cut(size, f"each is cut at {setting}", f"raise {_SETTING}")


def _malformed(call: Call) -> Fault | None:
    """A template may do without a message's content."""
    dataset = call.instance
    chats = (_sft.chat(dataset, row) for row in range(len(getattr(dataset, "messages", ()))))
    problems = (None if each == malformed_row.NO_CONTENT else each for each in map(malformed_row.chat_problem, chats))
    fault = malformed_row.check_column(getattr(dataset, "messages_key", ""), problems, len(dataset))
    if fault and not _trainer.reads_every_row(call):
        fault.default = "warn"
    return fault


def _keeps_a_stop(dataset: Any, row: int) -> bool:
    """Any special token may be one, as the model is not known here. The older dataset marks the place before it."""
    item, special = dataset[row], _vocabulary.special_tokens(dataset.tokenizer)
    ids = item["input_ids"].tolist()[not hasattr(dataset, "messages") :]
    return any(loss and each in special for each, loss in zip(ids, item["loss_mask"].tolist(), strict=False))


def _numbered(dataset: Any, fault: Fault | None) -> Fault | None:
    _sources.shown(fault, _sft.source(dataset))
    if fault and getattr(dataset, "shuffle", False) and getattr(dataset, "max_samples", -1) == len(dataset):
        fault.where = "rows are counted in the random sample that max_samples has drawn"
    return fault


def _too_long(dataset: Any) -> _long_rows.Search:
    roomier = _sft.with_limit(dataset, dataset.max_length + 1)

    def is_too_long(row: int) -> bool:
        with signals.suppress(Exception):  # verl reports a broken row when it reaches it
            item = roomier[row]
            tokens = item["attention_mask"].sum() if "attention_mask" in item else len(item["input_ids"])
            return bool(tokens > dataset.max_length)
        return False

    return _long_rows.search(map(_long_rows.most_tokens, _texts(dataset)), dataset.max_length, is_too_long)


def _texts(dataset: Any) -> Iterator[Any]:
    if not hasattr(dataset, "messages"):
        return ([{"content": text} for text in row] for row in zip(dataset.prompts, dataset.responses, strict=True))
    tools = getattr(dataset, "tools", None) or [None] * len(dataset)
    return ([messages, own] for messages, own in zip(dataset.messages, tools, strict=True))


def _unanswered(dataset: Any) -> dict[int, list[str]]:
    """The rows in which no turn has the role 'assistant', with the roles that they have."""
    found = {}
    for row, messages in enumerate(getattr(dataset, "messages", ())):
        if hasattr(messages, "__iter__") and all(isinstance(message, dict) for message in messages):
            roles = [message.get("role") for message in messages]
            if roles and all(isinstance(role, str) for role in roles) and "assistant" not in roles:
                found[row] = roles
    return found


def _without_loss(
    unanswered: dict[int, Any], filled: list[int], size: int, setting: str, complete: bool
) -> Fault | None:
    reasons = {}
    if unanswered:
        roles = quoted(dict.fromkeys(role for roles in unanswered.values() for role in roles), shown=5)
        cause = f"in {len(unanswered)}, no turn has the role 'assistant'; they have {roles}"
        reasons[cause] = "rename the answering role to 'assistant'"
    if filled:
        reasons[f"in {len(filled)}, nothing of the answer is within {setting}"] = f"raise {_SETTING}"
    rows, cause, fix = sorted([*unanswered, *filled]), "; ".join(reasons), "; ".join(reasons.values())
    return no_loss_tokens.check(rows, size, cause=cause, fix=fix, complete=complete or not filled)
