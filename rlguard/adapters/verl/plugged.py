"""Compares the reward functions and the tools that verl's config names with those that the run can reach."""

import functools
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _tables
from rlguard.adapters.verl import _trainer
from rlguard.core import signals
from rlguard.events import Plugged, Reason
from rlguard.patch.guard import RUN, Call, HookBody, Target, guard, instance

_ROLLOUT = "actor_rollout_ref.rollout"
_BUILT_IN_SCORERS = "verl.utils.reward_score"
"""Any other function of verl's only wraps the user's."""


@guard("verl.trainer.ppo.reward:load_reward_manager", emits=[Plugged], reads=["config"])
def reward_manager(call: Call) -> HookBody:
    loaded = call.notes["loaded"] = []
    yield RUN
    scorer = _unwrapped(getattr(call.result, "compute_score", None))
    is_verls = _callers.defined_in(scorer, "verl") and scorer.__module__.startswith(_BUILT_IN_SCORERS)
    # A manager of the user's may load anything, and before 0.7 no hook shows which file a function came from.
    if not type(call.result).__module__.startswith("verl.") or not (loaded or is_verls):
        return
    files = {key: value for key, value in _texts_in(call["config"]) if "reward" in key and _names_a_module(value)}
    sections = tuple(key.rpartition(".")[0] + "." for key, value in files.items() if value in loaded)
    # What stands beside a function that was loaded is handed to it.
    given = {key: value for key, value in files.items() if not key.startswith(sections)}
    if given and call.run.channel.is_first_in_the_job("reward functions"):
        read = "reward.custom_reward_function" if _reads_the_reward_section(call) else "custom_reward_function"
        instead = "verl's built-in scorer for each data_source" if is_verls else os.path.basename(loaded[0])
        reason = Reason(
            f"this entry point does not read that key, and scores with {instead}", f"give it as {read}.path"
        )
        call.emit(Plugged(noun="reward function", given=given, reached=loaded, why_not=reason))


@reward_manager.also(Target("verl.utils.import_utils:load_module", "0.7.1"), reads=["module_path"], inner=True)
def module_is_loaded(call: Call) -> None:
    if call.outer:
        call.outer.notes["loaded"].append(str(call["module_path"]))


@guard(*_trainer.LOADERS, emits=[Plugged], run_of=instance)
def tools(call: Call) -> HookBody:
    yield RUN
    trainer, config = call.instance, call.instance.config
    settings = _texts_in(_trainer.setting(config, _ROLLOUT), _ROLLOUT)
    given = {key: value for key, value in settings if "tool" in key.rpartition(".")[2] and key.endswith("path")}
    if not given or _trainer.setting(config, f"{_ROLLOUT}.mode") != "async" or _trainer.has_own_agent_loop(config):
        return
    default = _trainer.setting(config, f"{_ROLLOUT}.agent.default_agent_loop") or "single_turn_agent"
    agents = [_agents_of(getattr(trainer, name, None), default) for name in ("train_dataset", "val_dataset")]
    if all(agents) and not any(_may_call_tools(name) for names in agents for name in names):
        if "agent_name" in trainer.train_dataset.dataframe.column_names:
            fix = "give the rows that need them the agent_name 'tool_agent'"
        else:
            fix = f"set {_ROLLOUT}.agent.default_agent_loop=tool_agent, or give the rows that agent_name"
        reason = Reason(f"every row is run by {min(agents[0])}, which calls no tools", fix)
        call.emit(Plugged(noun="tools", given=given, reached=(), why_not=reason))


def _texts_in(section: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Give each setting that holds a text, with its dotted key."""
    for name in section if isinstance(section, Mapping) else ():
        key = f"{path}.{name}".lstrip(".")
        with signals.suppress(Exception):  # a value may be missing, or refer to one that is
            value = section[name]
            yield from [(key, value)] if isinstance(value, str) else _texts_in(value, key)


def _names_a_module(value: str) -> bool:
    return value.endswith(".py") or value.startswith("pkg://")


def _unwrapped(function: Any) -> Any:
    """verl hands the user's function to a caller of its own."""
    if not isinstance(function, functools.partial):
        return function
    return _unwrapped(next(filter(callable, function.args), function.func))


def _reads_the_reward_section(call: Call) -> bool:
    return "reward" in call.function.__globals__["get_custom_reward_fn"].__code__.co_names


def _agents_of(dataset: Any, default: str) -> set[str]:
    """Return none if the user's own code makes the rows."""
    table: Any = getattr(dataset, "dataframe", None)
    if not type(dataset).__module__.startswith("verl.") or not _tables.is_table(table):
        return set()
    return set(map(str, _tables.cells(table, "agent_name"))) if "agent_name" in table.column_names else {default}


def _may_call_tools(agent: str) -> bool:
    """Only a loop of verl's own that has no method for tools is known not to."""
    registry = getattr(sys.modules.get("verl.experimental.agent_loop.agent_loop"), "_agent_loop_registry", {})
    home, _, name = str(registry.get(agent, {}).get("_target_")).rpartition(".")
    loop = getattr(sys.modules.get(home), name, None) if home.startswith("verl.") else None
    return loop is None or any("tool" in each for each in dir(loop))
