"""Describes what OpenRLHF's datasets drop, cannot read, or keep without a loss."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _cells, _filters, _sources, _tables
from rlguard.adapters.openrlhf import _eval_sets
from rlguard.adapters.openrlhf._flags import flag, value
from rlguard.events import EVAL_SET, BadColumn, Dataset, Reason
from rlguard.patch.guard import ATTEMPT, RUN, Call, HookBody, Target, guard, instance
from rlguard.rules.base import quoted
from rlguard.rules.repairs import Edits, Remedy, set_attribute

_LONGEST_TOKEN = 64
"""Characters. A longer text is taken to be more than one token."""


@guard("openrlhf.datasets.reward_dataset:RewardDataset.__init__", emits=[Dataset], reads=["dataset"], run_of=instance)
def reward_dataset(call: Call) -> HookBody:
    def reasons(dropped: Any) -> list[Reason]:
        if call.instance.is_dpo:
            return [_long_prompt(call.instance)] * len(dropped)
        return [Reason("the prompt is null", "mend those rows")] * len(dropped)

    def malformed(table: Any, dropped: list[int]) -> list[BadColumn]:
        columns = _columns(call.instance, "prompt_key", "chosen_key", "rejected_key")
        chat = bool(call.instance.apply_chat_template)
        strict = list(columns) if chat else ["data.chosen_key", "data.rejected_key"]
        return bad_columns(table, columns, chat=chat, strict=strict, crashed=call.error is not None, dropped=dropped)

    yield from _construct(call, ("prompts", "chosens", "rejects", "extras"), malformed, reasons)


@guard("openrlhf.datasets.sft_dataset:SFTDataset.__init__", emits=[Dataset], reads=["dataset"], run_of=instance)
def sft_dataset(call: Call) -> HookBody:
    dataset = call.instance

    def reason(response: Any, prompt_tokens: int) -> Reason:
        if prompt_tokens >= dataset.max_length - 2:
            return _long_prompt(dataset)
        if not response and not dataset.output_key and not dataset.apply_chat_template:
            return Reason(
                f"there is no answer, as {flag('data.output_key')} is not set", f"set {flag('data.output_key')}"
            )
        return Reason(f"the {'prompt' if response else 'answer'} is empty or null", "mend those rows")

    def reasons(dropped: Any) -> list[Reason]:
        return list(map(reason, _tables.cells(dropped, "response"), _tables.cells(dropped, "prompt_ids_len")))

    def malformed(table: Any, dropped: list[int]) -> list[BadColumn]:
        columns = (
            _columns(dataset, "input_key") if dataset.pretrain_mode else _columns(dataset, "input_key", "output_key")
        )
        chat = bool(dataset.apply_chat_template) and not dataset.pretrain_mode
        crashed = call.error is not None
        return bad_columns(
            table, columns, chat=chat, strict=[] if chat else ["data.output_key"], crashed=crashed, dropped=dropped
        )

    yield from _construct(call, ("prompts", "responses", "prompt_ids_lens", "response_ranges"), malformed, reasons)


@guard(
    "openrlhf.datasets.prompts_dataset:PromptDataset.__init__",
    emits=[Dataset],
    reads=["dataset", "strategy"],
    run_of=instance,
)
def prompt_dataset(call: Call) -> HookBody:
    yield ATTEMPT
    table, args = call["dataset"], call["strategy"].args
    if not _tables.is_table(table):
        return
    if not len(table):
        reason = Reason("it was given no rows", "check the data path")
        call.emit(Dataset(label="prompt set", length=0, why_empty=reason, is_needed=False))
        return
    # Without any template, an agent may be meant to get the messages as they are.
    chat = bool(value(args, "data.apply_chat_template")) or not getattr(call.instance, "input_template", None)
    columns = {"data.input_key": value(args, "data.input_key")}
    find = functools.partial(bad_columns, table, columns, chat=chat, strict=(), crashed=call.error is not None)
    call.emit(_eval_sets.event(call, len(table), dropped={}, bad_columns=find))


@guard(
    Target("openrlhf.datasets.unpaired_preference_dataset:UnpairedPreferenceDataset.__init__", through="0.8.11"),
    emits=[Dataset],
    run_of=instance,
)
def kto_dataset(call: Call) -> HookBody:
    with _filters.watching("openrlhf") as filters:
        yield RUN
    for filtered in filters:
        dropped = {_long_prompt(call.instance): filtered.dropped}
        call.emit(_eval_sets.event(call, len(filtered.before), dropped=dropped, is_needed=False))


def _construct(
    call: Call,
    attributes: Collection[str],
    malformed: Callable[[Any, list[int]], list[BadColumn]],
    reasons: Callable[[Any], list[Reason]],
) -> HookBody:
    with _filters.watching("openrlhf") as filters:
        yield ATTEMPT
    dataset, table = call.instance, call["dataset"]
    if not _tables.is_table(table):
        return
    if not len(table):

        def build_empty(_: object) -> Edits:
            return [*(set_attribute(dataset, name, []) for name in attributes), *call.with_result(None)]

        reason = Reason(
            "it was given no rows; train_rm makes its eval set from 1% of the training set",
            f"pass {flag('eval.dataset')} if this is the eval set; otherwise check the data path",
        )
        remedies = {Remedy.BUILD_EMPTY: build_empty} if call.error is not None and filters else {}
        call.emit(Dataset(length=0, why_empty=reason, is_needed=False), remedies)
        return
    filtered = filters[0] if filters and filters[0].after is not None else None
    seen: dict[str, Any] = {"dropped": (lambda: filtered.by_reason(reasons)) if filtered else {}}
    # A subclass with its own process_data may read other columns, or cope with nulls.
    # So may one with its own __getitem__, unless the constructor has already crashed.
    readers = ("process_data",) if call.error else ("process_data", "__getitem__")
    if not _callers.first_override(dataset, readers, "openrlhf") and table.format["type"] != "custom":
        seen["bad_columns"] = lambda: malformed(table, filtered.dropped if filtered else [])
    # If this is the training set and nothing is left of it, the trainer's guard stops the run.
    call.emit(_eval_sets.event(call, len(table), is_needed=False, **seen))


def _columns(dataset: Any, *keys: str) -> dict[str, str]:
    return {f"data.{key}": getattr(dataset, key) for key in keys if getattr(dataset, key)}


def _long_prompt(dataset: Any) -> Reason:
    part = "the text before the last turn" if getattr(dataset, "multiturn", False) else "the prompt"
    return _filters.too_long(part, flag("data.max_len"), dataset.max_length)


@guard("openrlhf.datasets.sft_dataset:SFTDataset.__init__", emits=[Dataset], reads=["dataset"], run_of=instance)
def loss_tokens(call: Call) -> HookBody:
    with _filters.watching("openrlhf") as filters:
        yield RUN
    dataset = call.instance
    if _callers.first_override(dataset, ("__getitem__", "get_loss_mask"), "openrlhf"):
        return
    size = len(dataset.prompts)

    def without_loss() -> dict[Reason, list[int]]:
        if dataset.pretrain_mode:
            short = [row for row, text in enumerate(_tables.in_chunks(dataset.prompts)) if len(text) <= _LONGEST_TOKEN]
            rows = _filters.source_rows(filters, [row for row in short if dataset[row][0].numel() < 2], size)
            return {Reason("the text is empty, or a single token", "remove these rows"): rows}
        spans = enumerate(_tables.in_chunks(dataset.response_ranges)) if dataset.multiturn else ()
        if not (rows := _filters.source_rows(filters, [row for row, own in spans if not own], size)):
            return {}
        cause = f"only turns with the role 'assistant' are trained on, and these rows have {_roles(call, rows)}"
        return {Reason(cause, "rename the answering role to 'assistant'"): rows}

    users_code = _callers.first_override(dataset, ("__init__", "collate_fn"), "openrlhf")
    call.emit(_eval_sets.event(call, size, without_loss=without_loss, users_code=users_code))


def _roles(call: Call, rows: list[int]) -> str:
    chats: Any = _tables.cells(call["dataset"].select(rows[: _tables.CHUNK]), call.instance.input_key)
    return quoted(dict.fromkeys(message["role"] for chat in chats for message in chat), shown=5)


@guard(
    "openrlhf.datasets.reward_dataset:RewardDataset.__init__",
    "openrlhf.datasets.sft_dataset:SFTDataset.__init__",
    "openrlhf.datasets.prompts_dataset:PromptDataset.__init__",
    Target("openrlhf.datasets.unpaired_preference_dataset:UnpairedPreferenceDataset.__init__", through="0.8.11"),
    reads=["dataset"],
)
def given(call: Call) -> None:
    if call.wants_evidence:
        call.run_of(call.instance).sources.update(dict.fromkeys(("", EVAL_SET), _sources.table(call["dataset"])))


def bad_columns(
    table: Any,
    columns: dict[str, str],
    *,
    chat: bool,
    strict: Collection[str],
    crashed: bool,
    dropped: Collection[int] = (),
) -> list[BadColumn]:
    """Find the columns that OpenRLHF cannot read.

    `columns` maps settings to column names. Those in `strict` must hold messages with a chat template,
    and text without one; OpenRLHF converts the others.

    Rows that OpenRLHF dropped itself do no harm. Rows are read one by one only after a crash.
    """
    gone = set(dropped)
    for setting, column in columns.items():
        if column not in table.column_names:
            return _cells.missing(column, table.column_names, flag(setting)) if crashed else []
        if nulls := [row for row in _tables.null_rows(table, column) if row not in gone]:
            return [BadColumn(column, _cells.NULL, nulls)]
        first = next((cell for cell in _tables.cells(table, column) if cell is not None), "")
        if not chat and (isinstance(first, (list, dict)) or (setting in strict and not isinstance(first, str))):
            fix = f"pass {flag('data.apply_chat_template')} for lists of messages; otherwise make the column text"
            reason = Reason(f"has the type {type(first).__name__}, not str", fix)
            reason = _cells.SHAREGPT_PAIR if _cells.is_sharegpt_message(first) else reason
            return [BadColumn(column, reason, rows)] if (rows := _tables.without(len(table), list(gone))) else []
    for setting, column in columns.items() if chat and crashed else ():
        problems = (
            None if isinstance(cell, str) and setting not in strict else _cells.chat_problem(cell)
            for cell in _tables.cells(table, column)
        )
        if bad := _cells.in_column(column, problems):
            return bad
    return []
