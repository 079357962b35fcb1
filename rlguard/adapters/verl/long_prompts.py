"""Prompts over the limit, where verl's own length filter is off, as it is by default."""

import functools
from collections.abc import Iterator
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _long_rows, _sources, _tables
from rlguard.adapters.verl import _prompts, _trainer
from rlguard.adapters.verl._names import DIES_ON_IT
from rlguard.core import signals
from rlguard.events import Cut, Dataset, Limit, Source
from rlguard.patch import wrappers
from rlguard.patch.call import Call
from rlguard.patch.guard import RUN, HookBody, guard, instance
from rlguard.patch.targets import Target

_SETTING, _LOOP_SETTING = "data.max_prompt_length", "actor_rollout_ref.rollout.prompt_length"
_LOOP_CUTS = "verl's agent loop cuts off their start, whatever data.truncation says"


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
            text = _prompts.rendered(dataset, next(_tables.cells(table.select([row]), dataset.prompt_key)))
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
        dataset_class, _prompts.READERS, "verl"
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
