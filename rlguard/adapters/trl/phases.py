"""Tells when one of TRL's online trainers generates, and when it scores.

All is done on the quick path. After an exception the run stays in the phase, which is then the one that failed.
"""

from collections.abc import Callable, Mapping
from typing import Any

from rlguard.adapters.torch._channel import CHANNEL
from rlguard.adapters.transformers import _scores, _tools
from rlguard.adapters.trl._generation_batch import GENERATE
from rlguard.adapters.trl._targets import ONLINE_DPO_REWARDS, SDPO_REWARDS, group_trainers, moved
from rlguard.core import run
from rlguard.core.lifecycle.position import Outstanding
from rlguard.patch.guard import Call, guard
from rlguard.rules.phases import GENERATING, SCORING, UPDATING


def _generates(args: tuple[Any, ...], _: object) -> Callable[[Any], None]:
    trainer, position = args[0], run.of(args[0], CHANNEL).position
    before, inputs = position.visit(GENERATING), args[-1]
    if before == UPDATING and type(inputs) is list:
        position.outstanding[GENERATE] = Outstanding(len(inputs), lambda: _rows(trainer, inputs))

    def has_generated(batch: Any) -> None:
        """TRL pads the whole generation batch alike, and then splits it into micro-batches."""
        position.enter(before)
        if before == UPDATING:
            position.outstanding.clear()
            if type(batch) is dict:
                prompts, completions = batch.get("prompt_ids"), batch.get("completion_ids")
                width = getattr(prompts, "shape", (0,))[-1] + getattr(completions, "shape", (0,))[-1]
                position.memory.tokens[UPDATING] = width * trainer.args.per_device_train_batch_size

    return has_generated


def _scores_now(args: tuple[Any, ...], _: object) -> Callable[[Any], None]:
    position = run.of(args[0], CHANNEL).position
    before = position.visit(SCORING)
    return lambda _: position.enter(before)


@guard(*group_trainers(GENERATE), *moved("online_dpo", "OnlineDPO", "_generate"), subclasses=True, fast_path=_generates)
def generation(call: Call) -> None:
    """The quick path has done all."""


@generation.also(
    *group_trainers("_calculate_rewards"), *ONLINE_DPO_REWARDS, SDPO_REWARDS, subclasses=True, fast_path=_scores_now
)
def scoring(call: Call) -> None:
    """The quick path has done all."""


def _rows(trainer: Any, inputs: list[Any]) -> list[int | None]:
    if _tools.of(trainer).prepares_rows:
        return []
    prompts = [row.get("prompt") if isinstance(row, Mapping) else None for row in inputs]
    return _scores.source_rows(trainer.train_dataset, prompts, {})
