"""Tells when one of TRL's online trainers generates, and when it scores."""

import functools
from collections.abc import Mapping
from typing import Any

from rlguard.adapters import _phases
from rlguard.adapters.transformers import _scores, _tools
from rlguard.adapters.trl._generation_batch import GENERATE
from rlguard.adapters.trl._targets import ONLINE_DPO_REWARDS, SDPO_REWARDS, group_trainers, moved
from rlguard.core.lifecycle.position import Outstanding, Position
from rlguard.patch.guard import Call, guard, instance
from rlguard.rules.phases import EVALUATING, GENERATING, SCORING, UPDATING


@guard(*group_trainers(GENERATE), subclasses=True, run_of=instance)
def generation(call: Call) -> None:
    trainer, position = call.instance, call.run.position
    inputs, before = call.arguments[1:2], position.visit(GENERATING)
    if inputs and isinstance(inputs[0], list):
        rows = tuple if before == EVALUATING else functools.partial(_rows, trainer, inputs[0])
        position.outstanding[GENERATE] = Outstanding(len(inputs[0]), rows)
    call.afterwards(functools.partial(_generated, call, position, before))


@generation.also(*moved("online_dpo", "OnlineDPO", "_generate"), run_of=instance)
def online_generation(call: Call) -> None:
    _phases.visit(call, call.run.position, GENERATING)


@generation.also(
    *group_trainers("_calculate_rewards"), *ONLINE_DPO_REWARDS, SDPO_REWARDS, subclasses=True, run_of=instance
)
def scoring(call: Call) -> None:
    _phases.visit(call, call.run.position, SCORING)


def _generated(call: Call, position: Position, before: str, error: BaseException | None) -> None:
    """TRL pads the whole generation batch alike, and then splits it into micro-batches."""
    position.outstanding.pop(GENERATE, None)
    position.go_back(before, error)
    if before == UPDATING and type(batch := call.result) is dict and "completion_ids" in batch:
        width = sum(getattr(batch.get(key), "shape", [0])[-1] for key in ("prompt_ids", "completion_ids"))
        position.memory.tokens[UPDATING] = width * call.instance.args.per_device_train_batch_size


def _rows(trainer: Any, inputs: list[Any]) -> list[int | None]:
    if _tools.of(trainer).prepares_rows:
        return []
    prompts = [row.get("prompt") if isinstance(row, Mapping) else None for row in inputs]
    return _scores.source_rows(trainer.train_dataset, prompts, {})
