"""verl's SFT dataset renders each message alone, which not every chat template allows."""

import functools
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _long_rows
from rlguard.adapters.transformers import _templates, _vocabulary
from rlguard.adapters.verl import _sft, _trainer
from rlguard.core import signals
from rlguard.events import Answer, Dataset, Reason
from rlguard.patch.guard import ATTEMPT, Call, HookBody, guard, instance
from rlguard.rules.base import Fault, quoted
from rlguard.rules.tokens import template_mismatch

_MOST_ORDERS = 16
_SLACK = 1024
"""Tokens that the single turns may have over the whole chat. verl pads a row to its limit."""
_ROOM_FOR_IMAGES = 32_768
_OWN_DATASET = "set data.custom_cls to a dataset that renders each chat whole"
_ALONE = Reason("verl renders each turn alone, and the chat template then leaves that part out", _OWN_DATASET)


@guard(
    *_sft.CONSTRUCTORS,
    rules=[template_mismatch.RULE],
    emits=[Dataset],
    source=lambda call, row: _sft.row(call.instance, row),
    run_of=instance,
    users_code=lambda call: _callers.first_override(call.instance, ("__init__",), "verl"),
)
def answers(call: Call) -> HookBody:
    yield ATTEMPT
    dataset = call.instance
    if not _sft.is_surveyed(dataset):
        return
    if call.error is not None:
        yield None if _sft.has_images(dataset) else _probe_failed(call)
    elif not hasattr(dataset, "messages"):
        call.emit(_sft.event(call, has_eos=dataset.tokenizer.eos_token is not None or not len(dataset)))
    elif call.wants(template_mismatch.RULE):
        with _vocabulary.left_as_found(dataset.tokenizer):
            sample, refused = _compare(dataset)
        if not _sft.has_images(dataset) and (fault := _refused(call, refused)):
            yield fault
        else:
            call.emit(_sft.event(call, answers=sample))


def _probe_failed(call: Call) -> Fault | None:
    dataset = call.instance
    probing = any(frame.f_code.co_name == "extract_system_prompt_and_generation" for frame in call.crashed_frames())
    if not probing or not len(dataset) or _whole(dataset, 0) is None:
        return None
    cause = "verl measures the template on two user turns in a row, which it refuses; it renders your chats whole"
    return template_mismatch.in_pieces((), len(dataset), cause, _OWN_DATASET, fatal=True)


def _compare(dataset: Any) -> tuple[list[Answer], dict[int, Exception]]:
    """Return the answers of a sample, and the errors of those of its rows that verl cannot make."""
    sample, refused, tokenizer = [], {}, dataset.tokenizer
    header = _templates.users_header(tokenizer)
    for row in _rows_to_try(dataset):
        if (whole := _whole(dataset, row)) is None:
            continue
        limit = _long_rows.most_tokens(whole) + (_ROOM_FOR_IMAGES if _sft.has_images(dataset) else _SLACK)
        try:
            item = _sft.with_limit(dataset, limit)[row]
        except Exception as error:
            signals.pass_on(error)
            refused[row] = error
            continue
        if len(item["input_ids"]) == limit and item.get("attention_mask", [True])[-1]:  # it is cut even so
            continue
        chat, ids = _sft.chat(dataset, row), item["input_ids"].tolist()
        answer = Answer(
            row,
            _templates.answers_in(chat),
            _vocabulary.decode(tokenizer, _vocabulary.encode(tokenizer, whole)),
            _templates.taught_text(tokenizer, ids, item["loss_mask"].tolist()),
            functools.partial(_templates.why_answers_start_late, tokenizer, _ALONE, **_options(dataset, row)),
            seen=None if _sft.has_images(dataset) else _vocabulary.decode(tokenizer, ids),
            chat=_templates.messages_in(chat),
            tools=_templates.tools_in(_tools(dataset, row)),
            users_header=header,
        )
        sample.append(answer)
    return sample, refused


def _refused(call: Call, errors: dict[int, Exception]) -> Fault | None:
    dataset, fatal = call.instance, _trainer.reads_every_row(call)
    if rows := [row for row, error in errors.items() if type(error).__module__.startswith("jinja2")]:
        roles = quoted(_roles(_sft.chat(dataset, rows[0])), shown=4)
        cause = f"the template renders the whole chat ({roles}), but refuses single turns, which is how verl renders it"
        return template_mismatch.in_pieces(rows, len(dataset), cause, _OWN_DATASET, fatal=fatal)
    if rows := [row for row, error in errors.items() if "ignore_input_ids_mismatch" in str(error)]:
        cause = "verl renders each turn alone, and asserts that they add up to the whole chat, which they do not"
        fix = "set data.ignore_input_ids_mismatch=True to train on the turns as verl renders them"
        return template_mismatch.in_pieces(rows, len(dataset), cause, fix, fatal=fatal)
    return None


def _rows_to_try(dataset: Any) -> list[int]:
    """What a template refuses depends on the order of the roles, so each order has a row."""
    by_order: dict[tuple[Any, ...], int] = {}
    for row in range(len(dataset)):
        by_order.setdefault(tuple(dict.fromkeys(_roles(_sft.chat(dataset, row)))), row)
    return sorted({*_templates.sample(len(dataset)), *list(by_order.values())[:_MOST_ORDERS]})


def _roles(messages: Any) -> list[str]:
    return [str(each.get("role")) for each in messages if isinstance(each, dict)] if isinstance(messages, list) else []


def _options(dataset: Any, row: int) -> dict[str, Any]:
    own = getattr(dataset, "enable_thinking", None)
    thinking = own[row] if own is not None else getattr(dataset, "enable_thinking_default", None)
    options = dict(getattr(dataset, "apply_chat_template_kwargs", {}))
    return options | ({"enable_thinking": thinking} if isinstance(thinking, bool) else {})


def _tools(dataset: Any, row: int) -> Any:
    return dataset.tools[row] if getattr(dataset, "tools", None) is not None else None


def _whole(dataset: Any, row: int) -> str | None:
    """Return the chat as the template renders it in one piece, or None if it does not."""
    with signals.suppress(Exception):
        chat, tools = _sft.chat(dataset, row), _tools(dataset, row)
        return str(dataset.tokenizer.apply_chat_template(chat, tools=tools, tokenize=False, **_options(dataset, row)))
    return None
