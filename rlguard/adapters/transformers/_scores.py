"""Turns the scores of a trainer's `reward_funcs` into the fields of a Rollouts, and finds what each cannot see."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _tables
from rlguard.adapters.transformers import _origin, _reward_code
from rlguard.events import Hidden
from rlguard.rules.base import Fault, quoted
from rlguard.rules.rewards import malformed_reward

_THINK = "<think>"


def fields(scorer: Any, by_row: list[list[float]], weights: Sequence[float]) -> dict[str, Any]:
    """Return the rewards' fields. `scorer` is the trainer, or AsyncGRPO's rollout loop."""
    return {
        "rewards": totals(scorer, by_row, weights),
        "unscored": lambda: [all(map(math.isnan, row)) for row in by_row],
        "rewards_by_function": lambda: dict(zip(names(scorer, weights), zip(*by_row, strict=True), strict=False)),
        "reward_weights": lambda: dict(zip(names(scorer, weights), weights, strict=True)),
    }


def totals(scorer: Any, by_row: list[list[float]], weights: Sequence[float]) -> tuple[float, ...]:
    rewards = [sum(map(operator.mul, row, weights)) for row in by_row]
    if math.isnan(sum(rewards)):
        rewards = [math.nan if all(map(math.isnan, row)) else _nansum(row, weights) for row in by_row]
    if limits := getattr(scorer, "reward_clip_range", None):
        rewards = [total if math.isnan(total) else min(max(total, limits[0]), limits[1]) for total in rewards]
    return tuple(rewards)


def for_dead_rewards(trainer: Any, functions: int) -> dict[str, Any]:
    """Return the fields that show whether each of several functions has had its chance to score."""
    if functions < 2:
        return {}
    rows = _origin.rows_in(trainer.train_dataset)
    shuffled = getattr(trainer, "shuffle_dataset", False) and rows
    return {"extra_scores": {}, "dataset_size": rows, "shuffled": bool(shuffled)}


def is_in_order(trainer: Any) -> bool:
    """A stream is shuffled only within a buffer, and a sampler of the user's may do anything."""
    is_shuffled = getattr(trainer, "shuffle_dataset", True) and _tables.is_table(trainer.train_dataset)
    return not is_shuffled or bool(_origin.users_code(trainer, *_origin.LOADER))


def check_shape(rewards: Any, expected: int, function: str) -> Fault | None:
    """Check what one function has returned. None stands for no score."""
    source = f"the reward function {quoted([function])}"
    fault = malformed_reward.check_count(rewards, expected, source)
    if fault or not hasattr(rewards, "__len__"):
        return fault
    return malformed_reward.check_each(
        list(rewards), source, lambda reward: reward is None or malformed_reward.is_number(reward)
    )


def unscored(by_function: Any, rows: Sequence[int]) -> Any:
    """Return the scores with NaN in these rows, for which TRL gives a whole group no advantage."""
    copy = by_function.clone()
    copy[list(rows)] = math.nan
    return copy


def name(scorer: Any, column: int) -> str:
    names = getattr(scorer, "reward_func_names", ())
    return str(names[column]) if column < len(names) else f"number {column}"


def source_rows(table: Any, prompts: Sequence[Any], memory: dict[str, Any]) -> list[int | None]:
    """The sampler does not say which rows it drew, so they are looked up. A prompt that two rows share has none."""
    import numpy as np

    if not _tables.is_table(table) or "prompt" not in table.column_names:
        return [None] * len(prompts)
    if memory.get("hashed") is not table:  # the evidence may ask in every step
        hashes = np.fromiter((hash(repr(prompt)) for prompt in _tables.cells(table, "prompt")), dtype=np.int64)
        memory.update(hashed=table, hashes=hashes)
    found = {key: np.flatnonzero(memory["hashes"] == hash(key)) for key in set(map(repr, prompts))}
    return [int(rows[0]) if len(rows := found[repr(prompt)]) == 1 else None for prompt in prompts]


def _nansum(row: Sequence[float], weights: Sequence[float]) -> float:
    """Add up a row's scores as TRL does, where a weight of 0 makes an infinity count for nothing."""
    return sum(part for part in map(operator.mul, row, weights) if not math.isnan(part))


def names(scorer: Any, weights: Sequence[float]) -> list[str]:
    given = [name(scorer, column) for column in range(len(weights))]
    return [each if given.count(each) == 1 else f"{each} (number {column})" for column, each in enumerate(given)]


def hidden(trainer: Any, labels: Sequence[str], ids: Any, completions: Any, prompts: Any) -> dict[str, Hidden]:
    """Return what is hidden, by function. `ids`, `completions` and the padded `prompts` are this rank's."""
    written, given, found = {each for row in ids or () for each in row}, repr(completions), {}
    for name, function in zip(labels, trainer.reward_funcs, strict=False):
        tokens = _reward_code.special_tokens(function, trainer.processing_class)
        if lost := [text for number, text in tokens.items() if number in written and text not in given]:
            found[name] = Hidden(lost[0], "decoding")
        elif _is_think_format(function) and _opens_thinking(trainer.processing_class, prompts):
            found[name] = Hidden(_THINK, "prompt")
    return found


def _is_think_format(function: Any) -> bool:
    """The user's own may put the tag back."""
    return getattr(function, "__name__", "") == "think_format_reward" and _callers.defined_in(function, "trl")


def _opens_thinking(tokenizer: Any, prompts: Any) -> bool:
    return prompts is not None and all(tokenizer.decode(row[-8:]).rstrip().endswith(_THINK) for row in prompts)
