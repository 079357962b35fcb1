"""RLHFDataset: its length filter, which also swallows errors, and rows that cannot be read."""

from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _filters, _sources, _tables
from rlguard.adapters.verl import _prompts, _trainer
from rlguard.core import signals
from rlguard.patch.call import Call
from rlguard.patch.guard import ATTEMPT, HookBody, guard, instance
from rlguard.rules.base import Fault, quoted
from rlguard.rules.data import dropped_rows, empty_dataset, malformed_row
from rlguard.rules.data.dropped_rows import Reason

_PROMPT_KEY = "data.prompt_key"


@guard(
    "verl.utils.dataset.rl_dataset:RLHFDataset.__init__",
    rules=[dropped_rows.RULE, empty_dataset.RULE, malformed_row.RULE],
    run_of=instance,
    users_code=lambda call: _callers.first_override(call.instance, _prompts.READERS, "verl"),
)
def length_filter(call: Call) -> HookBody:
    with _filters.watching("verl") as filters:
        yield ATTEMPT
    dataset = call.instance
    for filtered in filters:
        table = filtered.before
        if filtered.after is None:  # up to 0.5.0, the filter raises on a broken row
            yield _sources.shown(_unreadable_prompts(dataset, table), _sources.table(table))
        elif filtered.dropped:
            lost = dropped_rows.by_reason(filtered.dropped, _reasons(dataset, table.select(filtered.dropped)))
            yield _sources.shown(empty_dataset.check_filter(lost, len(table), fatal=True), _sources.table(table))
    if call.error is None:
        yield _text_prompts(call, filters)


@guard(
    "verl.utils.dataset.rl_dataset:RLHFDataset.__getitem__",
    rules=[malformed_row.RULE],
    reads=["item"],
    run_of=instance,
    source=lambda call, _: _sources.table(call.instance.dataframe)(int(call["item"])),
)
def read_row(call: Call) -> HookBody:
    yield ATTEMPT
    dataset, number = call.instance, call["item"]
    table: Any = getattr(dataset, "dataframe", None)
    if call.error is None or isinstance(call.error, IndexError) or not _tables.is_table(table):
        return
    if dataset.prompt_key not in table.column_names:
        yield malformed_row.missing_column(dataset.prompt_key, table.column_names, _PROMPT_KEY)
        return
    row = table[int(number)]
    if problem := malformed_row.chat_problem(row[dataset.prompt_key]):
        yield malformed_row.found(dataset.prompt_key, [int(number)], problem, None)
    elif isinstance(call.error, AttributeError) and row.get("extra_info", {}) is None:
        fix = "give every row an extra_info, such as {'index': 0}; rows are numbered after the length filter"
        yield malformed_row.found("extra_info", [int(number)], malformed_row.NULL, None, fix)


def _text_prompts(call: Call, filters: list[_filters.Filtered]) -> Fault | None:
    """Unless its length filter trips on them, verl hands them to the chat template as if they were messages."""
    dataset = call.instance
    table: Any = getattr(dataset, "dataframe", None)
    key = dataset.prompt_key
    if not _tables.is_table(table) or getattr(table.features.get(key), "dtype", "") not in ("string", "large_string"):
        return None
    # A dataset or an agent loop of the user's may want text.
    own_loop = _trainer.has_own_agent_loop(_trainer.config_above(call))
    if own_loop or "agent_name" in table.column_names or _callers.first_override(dataset, _prompts.READERS, "verl"):
        return None
    rows = _filters.source_rows(filters, list(range(len(table))), len(table))
    fix = "store each prompt as [{'role': 'user', 'content': text}]"
    fault = malformed_row.found(key, rows, malformed_row.NOT_MESSAGES, len(table), fix) if rows else None
    return _sources.shown(fault, _sources.renumbered(table, range(len(table)), rows))


def _unreadable_prompts(dataset: Any, table: Any) -> Fault | None:
    key = dataset.prompt_key
    if key not in table.column_names:
        return malformed_row.missing_column(key, table.column_names, _PROMPT_KEY)
    prompts = _tables.cells(table, key)
    problems = (malformed_row.chat_problem(prompt) if _render_error(dataset, prompt) else None for prompt in prompts)
    return malformed_row.check_column(key, problems, len(table))


def _reasons(dataset: Any, dropped: Any) -> list[Reason]:
    key = dataset.prompt_key
    if key not in dropped.column_names:
        missing = malformed_row.missing_column(key, dropped.column_names, _PROMPT_KEY)
        return [Reason(f"{missing.what}: {missing.cause}", missing.fix)] * len(dropped)
    return [_reason(dataset, prompt) for prompt in _tables.cells(dropped, key)]


def _reason(dataset: Any, prompt: Any) -> Reason:
    error = _render_error(dataset, prompt)
    if error is None:
        part = "the prompt" if dataset.processor is None else "the prompt's media failed to load, or it"
        return dropped_rows.too_long(part, "data.max_prompt_length", dataset.max_prompt_length)
    if problem := malformed_row.chat_problem(prompt):
        return Reason(f"{quoted([dataset.prompt_key])} {problem}", "mend the broken rows")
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
