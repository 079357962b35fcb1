"""The constructors of RewardDataset, SFTDataset and PromptDataset."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _filters, _tables
from rlguard.adapters.openrlhf import _eval_sets, _rows
from rlguard.adapters.openrlhf._flags import flag, value
from rlguard.events import BadColumn, Dataset, Reason
from rlguard.patch.call import Call
from rlguard.patch.guard import ATTEMPT, RUN, HookBody, guard, instance
from rlguard.patch.targets import Target
from rlguard.rules.repairs import Edits, Remedy, set_attribute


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
        return _rows.bad_columns(
            table, columns, chat=chat, strict=strict, crashed=call.error is not None, dropped=dropped
        )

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
        return _rows.bad_columns(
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
    find = functools.partial(_rows.bad_columns, table, columns, chat=chat, strict=(), crashed=call.error is not None)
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
