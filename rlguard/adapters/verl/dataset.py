"""RLHFDataset: its length filter, which also swallows errors, and rows that cannot be read."""

import functools
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _cells, _filters, _sources, _tables
from rlguard.adapters.verl import _prompts, _trainer
from rlguard.core import signals
from rlguard.events import BadColumn, Dataset, Reason
from rlguard.patch.call import Call
from rlguard.patch.guard import ATTEMPT, HookBody, guard, instance
from rlguard.rules.base import quoted

_PROMPT_KEY = "data.prompt_key"


@guard("verl.utils.dataset.rl_dataset:RLHFDataset.__init__", emits=[Dataset], run_of=instance)
def length_filter(call: Call) -> HookBody:
    with _filters.watching("verl") as filters:
        yield ATTEMPT
    dataset, held = call.instance, getattr(call.instance, "dataframe", None)
    users_code = "" if call.error else _callers.first_override(dataset, _prompts.READERS, "verl")
    for filtered in filters:
        table = filtered.before
        seen: dict[str, Any]
        if filtered.after is None:  # up to 0.5.0, the filter raises on a broken row
            seen = {"bad_columns": functools.partial(_unreadable_prompts, dataset, table)}
        else:
            seen = {"dropped": functools.partial(filtered.by_reason, functools.partial(_reasons, dataset))}
        evidence = functools.partial(_sources.table, table)
        call.emit(Dataset(length=len(table), evidence=evidence, users_code=users_code, **seen))
    if call.error is None and _tables.is_table(held):
        if not filters:
            call.emit(Dataset(length=len(dataset.dataframe), dropped={}))
        if not users_code:
            _announce_text_prompts(call, filters)


@guard("verl.utils.dataset.rl_dataset:RLHFDataset.__getitem__", emits=[Dataset], reads=["item"], run_of=instance)
def read_row(call: Call) -> HookBody:
    yield ATTEMPT
    table: Any = getattr(call.instance, "dataframe", None)
    if call.error is not None and not isinstance(call.error, IndexError) and _tables.is_table(table):
        call.emit(Dataset(bad_columns=lambda: _unreadable_row(call, table), evidence=lambda: _sources.table(table)))


def _unreadable_row(call: Call, table: Any) -> list[BadColumn]:
    key, number = call.instance.prompt_key, int(call["item"])
    if key not in table.column_names:
        return _cells.missing(key, table.column_names, _PROMPT_KEY)
    if problem := _cells.chat_problem(table[number][key]):
        return [BadColumn(key, problem, [number])]
    if isinstance(call.error, AttributeError) and table[number].get("extra_info", {}) is None:
        fix = "give every row an extra_info, such as {'index': 0}; rows are numbered after the length filter"
        return [BadColumn("extra_info", Reason(_cells.NULL.cause, fix), [number])]
    return []


def _announce_text_prompts(call: Call, filters: list[_filters.Filtered]) -> None:
    """Unless its length filter trips on them, verl hands them to the chat template as if they were messages."""
    table, key = call.instance.dataframe, call.instance.prompt_key
    if not len(table) or getattr(table.features.get(key), "dtype", "") not in ("string", "large_string"):
        return
    # An agent loop of the user's may want text.
    if _trainer.has_own_agent_loop(_trainer.config_above(call)) or "agent_name" in table.column_names:
        return
    rows = _filters.source_rows(filters, list(range(len(table))), len(table))
    reason = Reason(_cells.NOT_MESSAGES.cause, "store each prompt as [{'role': 'user', 'content': text}]")
    evidence = functools.partial(_sources.renumbered, table, range(len(table)), rows)
    call.emit(Dataset(length=len(table), bad_columns=[BadColumn(key, reason, rows)], evidence=evidence))


def _unreadable_prompts(dataset: Any, table: Any) -> list[BadColumn]:
    key = dataset.prompt_key
    if key not in table.column_names:
        return _cells.missing(key, table.column_names, _PROMPT_KEY)
    prompts = _tables.cells(table, key)
    return _cells.in_column(
        key, (_cells.chat_problem(each) if _render_error(dataset, each) else None for each in prompts)
    )


def _reasons(dataset: Any, dropped: Any) -> list[Reason]:
    key = dataset.prompt_key
    if key not in dropped.column_names:
        cause, fix = _cells.missing(key, dropped.column_names, _PROMPT_KEY)[0].reason
        return [Reason(f"the data has no column {quoted([key])}: {cause}", fix)] * len(dropped)
    return [_reason(dataset, prompt) for prompt in _tables.cells(dropped, key)]


def _reason(dataset: Any, prompt: Any) -> Reason:
    error = _render_error(dataset, prompt)
    if error is None:
        part = "the prompt" if dataset.processor is None else "the prompt's media failed to load, or it"
        return _filters.too_long(part, "data.max_prompt_length", dataset.max_prompt_length)
    if problem := _cells.chat_problem(prompt):
        return Reason(f"{quoted([dataset.prompt_key])} {problem.cause}", "mend the broken rows")
    if not getattr(dataset.processor or dataset.tokenizer, "chat_template", None):
        return Reason("the tokenizer has no chat template", "use an instruct model's tokenizer, or set a template")
    return Reason(f"the chat template raised {error}", "mend the broken rows; verl printed the traceback above")


def _render_error(dataset: Any, prompt: Any) -> str | None:
    """Only the exception's type: its text may quote the row."""
    tools = {"tools": dataset.tool_schemas} if getattr(dataset, "tool_schemas", None) else {}
    try:
        _prompts.rendered(dataset, prompt, **tools)
    except Exception as error:
        signals.pass_on(error)
        return type(error).__name__
    return None
