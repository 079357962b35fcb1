"""Describes an RLHFDataset: what its length filter drops, rows that it cannot read, and prompts that are cut."""

import functools
from collections.abc import Iterator
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _cells, _filters, _long_rows, _sources, _tables
from rlguard.adapters.verl import _trainer
from rlguard.adapters.verl._names import DIES_ON_IT
from rlguard.core import signals
from rlguard.events import BadColumn, Cut, Dataset, Limit, Reason, Source
from rlguard.patch import wrappers
from rlguard.patch.guard import ATTEMPT, RUN, Call, HookBody, Target, guard, instance
from rlguard.rules.base import quoted

_PROMPT_KEY = "data.prompt_key"
_SETTING, _LOOP_SETTING = "data.max_prompt_length", "actor_rollout_ref.rollout.prompt_length"
_LOOP_CUTS = "verl's agent loop cuts off their start, whatever data.truncation says"
READERS = ("__init__", "_read_files_and_tokenize", "__getitem__", "_build_messages")
"""A subclass with its own may make anything of a row."""


@guard("verl.utils.dataset.rl_dataset:RLHFDataset.__init__", emits=[Dataset], run_of=instance)
def length_filter(call: Call) -> HookBody:
    with _filters.watching("verl") as filters:
        yield ATTEMPT
    dataset, held = call.instance, getattr(call.instance, "dataframe", None)
    users_code = "" if call.error else _callers.first_override(dataset, READERS, "verl")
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
        rendered(dataset, prompt, **tools)
    except Exception as error:
        signals.pass_on(error)
        return type(error).__name__
    return None


@guard("verl.utils.dataset.rl_dataset:RLHFDataset.__init__", emits=[Dataset], run_of=instance)
def prompt_set(call: Call) -> HookBody:
    yield RUN
    dataset, config = call.instance, _trainer.config_above(call)
    table: Any = getattr(dataset, "dataframe", None)
    if (
        not _is_surveyed(type(dataset), config)
        or not _tables.is_table(table)
        or dataset.prompt_key not in table.features
    ):
        return
    cuts_itself = _cuts_itself(dataset)
    tokens = (
        dataset.max_prompt_length
        if cuts_itself
        else _trainer.setting(config, _LOOP_SETTING) or dataset.max_prompt_length
    )
    if dataset.filter_overlong_prompts and tokens >= dataset.max_prompt_length:
        return

    def is_too_long(row: int) -> bool:
        """The prompt is measured without its media and tools, so it is never longer than the model gets it."""
        with signals.suppress(Exception):  # a row that does not render is `malformed-row`
            text = rendered(dataset, next(_tables.cells(table.select([row]), dataset.prompt_key)))
            return bool(len(dataset.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]) > tokens)
        return False

    def cuts() -> Iterator[Cut]:
        sizes = map(_long_rows.most_tokens, _tables.cells(table, dataset.prompt_key))
        if (found := _long_rows.search(sizes, tokens, is_too_long)).rows:
            effect = _own_effect(dataset) if cuts_itself else _loop_effect()
            limit = _limit(tokens, tokens == dataset.max_prompt_length, effect)
            fatal = cuts_itself and dataset.truncation == "error" and _trainer.reads_every_row(call)
            yield Cut(
                "prompt", sorted(_tables.positions(table)[found.rows].tolist()), limit, found.complete, fatal=fatal
            )

    def evidence() -> Source:
        return _sources.renumbered(table, range(len(table)), _tables.positions(table).tolist())

    call.emit(Dataset(length=len(table), cuts=cuts, evidence=evidence))


@guard(
    Target("verl.experimental.agent_loop.agent_loop:AgentLoopBase._cap_text_prompt_length", "0.9"),
    emits=[Dataset],
    reads=["prompt_ids"],
)
def in_agent_loop(call: Call) -> HookBody:
    """Only the agent loop shows what a dataset or a loop of the user's makes of a row."""
    yield RUN
    loop, tokens = call.instance, len(call["prompt_ids"])
    if len(call.result) < tokens and not _is_surveyed(loop.dataset_cls, loop.config):
        limit = _limit(len(call.result), len(call.result) == loop.config.data.max_prompt_length, _LOOP_CUTS)
        row = functools.partial(_sources.rollout, loop.tokenizer, call["prompt_ids"], None)
        call.emit(Dataset(cuts=[Cut("prompt", [0], limit, lengths=[tokens])], evidence=lambda: lambda _: row()))


def _is_surveyed(dataset_class: type, config: Any) -> bool:
    own_dataset = not hasattr(dataset_class, "_build_messages") or _callers.first_override(
        dataset_class, READERS, "verl"
    )
    return not own_dataset and not _trainer.has_own_agent_loop(config)


def _cuts_itself(dataset: Any) -> bool:
    """Up to 0.6, the dataset tokenises the prompts."""
    return "raw_prompt_ids" in wrappers.of(type(dataset).__getitem__)[-1].__code__.co_varnames


def _own_effect(dataset: Any) -> str:
    if dataset.truncation == "error":
        return DIES_ON_IT
    return "verl cuts off their " + {"left": "start", "right": "end"}.get(dataset.truncation, "middle")


def _loop_effect() -> str:
    from verl.experimental.agent_loop.agent_loop import AgentLoopBase

    template = getattr(AgentLoopBase, "apply_chat_template", None)
    cuts = hasattr(AgentLoopBase, "_cap_text_prompt_length") or (
        template and "prompt_length" in template.__code__.co_varnames
    )
    return _LOOP_CUTS if cuts else "verl pads prompts to that length, but does not cut or filter longer ones"


def _limit(tokens: int, is_the_datasets: bool, effect: str) -> Limit:
    if is_the_datasets:
        fix = f"raise {_SETTING}, or set data.filter_overlong_prompts=True"
        return Limit(tokens, f"{_SETTING}={tokens}", effect, fix)
    return Limit(tokens, f"{_LOOP_SETTING}={tokens}", effect, f"raise {_LOOP_SETTING}")


def rendered(dataset: Any, prompt: Any, **more: Any) -> str:
    options = {**getattr(dataset, "apply_chat_template_kwargs", {}), "tokenize": False, "add_generation_prompt": True}
    options.pop("return_dict", None)
    return str((dataset.processor or dataset.tokenizer).apply_chat_template(prompt, **options | more))
