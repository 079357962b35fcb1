"""Finds the rows of verl's supervised datasets that are too long, or have nothing to learn from."""

from collections.abc import Iterator
from typing import Any

from rlguard.adapters.datasets import _cells, _long_rows
from rlguard.adapters.transformers import _vocabulary
from rlguard.adapters.verl import _sft, _trainer
from rlguard.adapters.verl._names import DIES_ON_IT
from rlguard.core import signals
from rlguard.events import BadColumn, Cut, Dataset, Limit, Reason
from rlguard.patch.guard import RUN, Call, HookBody, guard, instance
from rlguard.rules.base import quoted

_SETTING = "data.max_length"


@guard(*_sft.CONSTRUCTORS, emits=[Dataset], run_of=instance)
def survey(call: Call) -> HookBody:
    yield RUN
    dataset = call.instance
    if not _sft.is_surveyed(dataset):
        return
    call.emit(_sft.event(call, dropped={}, bad_columns=lambda: _malformed(call)))
    found, refuses, unanswered = _too_long(dataset), dataset.truncation == "error", _unanswered(dataset)
    filled = (
        []
        if refuses
        else [row for row in found.rows if row not in unanswered and not _sft.item(dataset, row)["loss_mask"].any()]
    )
    setting = f"{_SETTING}={dataset.max_length}"
    roles = quoted(dict.fromkeys(role for roles in unanswered.values() for role in roles), shown=5)
    no_answer = Reason(
        f"no turn has the role 'assistant'; they have {roles}", "rename the answering role to 'assistant'"
    )
    no_room = Reason(f"nothing of the answer is within {setting}", f"raise {_SETTING}")
    without_loss = {no_answer: list(unanswered), no_room: filled}
    call.emit(_sft.event(call, without_loss=without_loss, all_were_tried=found.complete or not filled))

    # Without padding, verl cuts the end whichever side is asked for.
    side = "start" if dataset.truncation == "left" and getattr(dataset, "pad_mode", "") != "no_padding" else "end"
    limit = Limit(dataset.max_length, setting, DIES_ON_IT if refuses else f"verl cuts off their {side}", no_room.fix)
    rows = found.rows if refuses else sorted(set(found.rows) - {*filled, *unanswered})
    cut = Cut("row", rows, limit, found.complete, fatal=refuses and _trainer.reads_every_row(call))
    all_cut = not refuses and len(found.rows) == len(dataset) and bool(rows)
    call.emit(
        _sft.event(
            call, cuts=[cut], keeps_a_stop=lambda: not all_cut or any(_keeps_a_stop(dataset, each) for each in rows)
        )
    )


def _malformed(call: Call) -> list[BadColumn]:
    """A template may do without a message's content."""
    dataset = call.instance
    chats = (_sft.chat(dataset, row) for row in range(len(getattr(dataset, "messages", ()))))
    problems = (None if each == _cells.NO_CONTENT else each for each in map(_cells.chat_problem, chats))
    return _cells.in_column(getattr(dataset, "messages_key", ""), problems, _trainer.reads_every_row(call))


def _keeps_a_stop(dataset: Any, row: int) -> bool:
    """Any special token may be one, as the model is not known here. The older dataset marks the place before it."""
    item, special = _sft.item(dataset, row), _vocabulary.special_tokens(dataset.tokenizer)
    ids = item["input_ids"].tolist()[not hasattr(dataset, "messages") :]
    return any(loss and each in special for each, loss in zip(ids, item["loss_mask"].tolist(), strict=False))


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
    """Return the rows in which no turn has the role 'assistant', with the roles that they have."""
    found = {}
    for row, messages in enumerate(getattr(dataset, "messages", ())):
        if hasattr(messages, "__iter__") and all(isinstance(message, dict) for message in messages):
            roles = [message.get("role") for message in messages]
            if roles and all(isinstance(role, str) for role in roles) and "assistant" not in roles:
                found[row] = roles
    return found
