"""Reads one generation batch of GRPO or RLOO from what TRL has computed. Its rows are those of all ranks."""

import functools
import math
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _sources
from rlguard.adapters.torch import _advantages
from rlguard.adapters.transformers import _origin, _scores, _tools
from rlguard.events import IN_THE_SOURCE, Baseline, Hidden
from rlguard.patch.guard import LOOK, Call
from rlguard.rules.repairs import Edits, set_item

GENERATE = "_generate_and_score_completions"
LOSS = (*_origin.LOSS, "compute_liger_loss")
_EPSILON = 1e-4
"""What TRL adds to a standard deviation."""


def _fields(names: str) -> dict[str, object]:
    return dict.fromkeys(names.split(), IN_THE_SOURCE)


BEFORE_THE_ESTIMATOR = _fields(
    "step rewards groups ranks unscored rewards_by_function reward_weights lengths ids prompt_ids tokenizer "
    "stop_reasons source_rows names scales_each_function kl_in_reward baseline users_code held_back training"
)
AFTER_IT = BEFORE_THE_ESTIMATOR | _fields("advantages")
OF_ONE_FUNCTION = {name: each for name, each in AFTER_IT.items() if name != "training"} | _fields(
    "hidden all_masked in_order"
)
OF_SEVERAL = OF_ONE_FUNCTION | _fields("extra_scores dataset_size shuffled")


@functools.lru_cache(maxsize=4)
def _groups(rows: int, size: int) -> tuple[int, ...]:
    return tuple(row // size for row in range(rows))


class GenerationBatch:
    """Its attributes that are named in the tables above are the fields of the batch's events."""

    frame: FrameType | None = None
    """That of the method which makes the advantages. It keeps its variables after it has returned."""
    all_trls = False
    """Only TRL's own code lies between the rewards and that method, so they are final."""
    by_function: Any = None
    gathered_lengths: Any = None
    was_announced = False
    """The early event came before the estimator. The rewards then stay those from before any repair."""
    result: Any = None
    rewards: tuple[float, ...] = ()
    """It is empty if they cannot be read."""
    groups: tuple[int, ...] = ()
    weights: Sequence[float] = ()
    is_finite = True

    def __init__(self, call: Call | None, trainer: Any, memory: dict[str, Any]) -> None:
        self.call, self.trainer, self._memory = call, trainer, memory
        self.training: bool = trainer.model.training
        self.step: int = trainer.state.global_step + self.training
        self.processes: int = memory["processes"]

    def glance(self, by_function: Any) -> object:
        """Read the rewards as they are returned, and ask for the hook if one is not finite."""
        frame: FrameType | None = sys._getframe(1)
        all_trls = True
        while frame is not None:
            all_trls = all_trls and frame.f_globals.get("__name__", "").startswith(("trl.", "rlguard."))
            if frame.f_code.co_name == GENERATE:
                self.frame, self.all_trls = frame, all_trls
                break
            frame = frame.f_back
        self.read(by_function)
        return None if self.is_finite else LOOK

    def variable(self, name: str) -> Any:
        return self.frame.f_locals.get(name) if self.frame else None

    def read(self, by_function: Any) -> None:
        """Each read of a tensor is a sync."""
        trainer, self.by_function = self.trainer, by_function
        self.weights = weights = trainer.reward_weights.tolist()
        self._by_row = by_row = by_function.tolist() if getattr(by_function, "ndim", 0) == 2 else []
        self.rewards = _scores.totals(trainer, by_row, weights) if by_row and len(by_row[0]) == len(weights) else ()
        self.is_finite = math.isfinite(sum(map(sum, by_row)))
        size = trainer.num_generations
        self.groups = _groups(len(by_row), size if self.training else getattr(trainer, "num_generations_eval", size))

    def __getattr__(self, name: str) -> Any:
        """Give the fields that every trainer with `reward_funcs` has alike."""
        if name in ("unscored", "rewards_by_function", "reward_weights"):
            return _scores.fields(self.trainer, self._by_row, self.weights)[name]
        if name in ("extra_scores", "dataset_size", "shuffled"):
            return _scores.for_dead_rewards(self.trainer, len(self.weights))[name]
        raise AttributeError(name)

    def ranks(self) -> list[int] | None:
        size = len(self.rewards)
        return [row * self.processes // size for row in range(size)] if self.processes > 1 else None

    @property
    def tokenizer(self) -> Any:
        return self.trainer.processing_class

    def kl_in_reward(self) -> bool:
        return hasattr(self.trainer, "normalize_advantages") and bool(self.trainer.beta)

    @property
    def scales_each_function(self) -> bool:
        return getattr(self.trainer, "multi_objective_aggregation", "") == "normalize_then_sum"

    @property
    def scales_over_the_batch(self) -> bool:
        """One group's rewards then move every other group's advantages."""
        return (
            self.scales_each_function
            or getattr(self.trainer, "scale_rewards", None) == "batch"
            or getattr(self.trainer, "normalize_advantages", False)
        )

    def in_order(self) -> bool:
        return _scores.is_in_order(self.trainer)

    def users_code(self) -> str:
        return _origin.users_code(self.trainer, *self._what_comes_later())

    def held_back(self) -> str:
        return _origin.tools_code(self.trainer, *self._what_comes_later())

    def all_masked(self) -> bool:
        masks = self.trainer.mask_truncated_completions
        return bool(masks) and self.stop_reasons() is not None and self._has_trls_advantages

    def baseline(self) -> Baseline:
        return "group" if self._has_trls_advantages else "own"

    def advantages(self) -> list[float | None] | None:
        if self._has_trls_advantages:
            return list(self.variable("all_process_advantages").tolist())
        if (local := self._local_advantages()) is None:
            return None
        return self._among_all_rows(_advantages.furthest_from_zero(local.reshape(len(local), -1), 1))

    def lengths(self) -> list[int | None]:
        if self.gathered_lengths is not None:
            return list(self.gathered_lengths.tolist())
        local = self._among_all_rows([len(ids) for ids in self.variable("completion_ids_list") or ()])
        return local or [None] * len(self.by_function)

    def ids(self) -> list[Any] | None:
        return self._among_all_rows(self.variable("completion_ids_list"))

    def prompt_ids(self) -> list[Any] | None:
        ids, mask = self.variable("prompt_ids"), self.variable("prompt_mask")
        return self._among_all_rows(_sources.unpadded(ids, mask)) if hasattr(mask, "bool") else None

    def stop_reasons(self) -> list[str] | None:
        """TRL shares only how many were cut off, so they are known if all were."""
        clipped = self.trainer._metrics["train" if self.training else "eval"].get("completions/clipped_ratio")
        return ["length"] * len(self.by_function) if clipped and clipped[-1] == 1 else None

    def hidden(self) -> dict[str, Hidden]:
        seen = map(self.variable, ("completion_ids_list", "completions", "prompt_ids"))
        return _scores.hidden(self.trainer, _scores.names(self.trainer, self.trainer.reward_weights), *seen)

    def source_rows(self) -> list[int | None] | None:
        inputs = self.variable("inputs")
        if not self.training or not isinstance(inputs, list) or _tools.of(self.trainer).prepares_rows:
            return None
        prompts = [row.get("prompt") if isinstance(row, Mapping) else None for row in inputs]
        return self._among_all_rows(_scores.source_rows(self.trainer.train_dataset, prompts, self._memory))

    def names(self) -> dict[str, str]:
        names = {"max_length": "max_completion_length", "mask_truncated": "mask_truncated_completions"}
        names["sampling"] = "check temperature, top_k and top_p, also in the checkpoint's generation_config"
        if getattr(self.trainer, "normalize_advantages", False):
            names["no_scaling"] = "normalize_advantages=False"
        elif getattr(self.trainer, "scale_rewards", "none") not in ("none", False) and not self.scales_each_function:
            names["no_scaling"] = "scale_rewards=False"
        return names

    def zero(self, rows: Sequence[int]) -> Edits:
        own = [row - self._local.start for row in rows if row in self._local]
        return [set_item(self.result, "advantages", _advantages.zeroed(self.result["advantages"], own))]

    def finish_leaving_out(self, result: Any, rows: Sequence[int]) -> Edits:
        """Up to 1.0, TRL counts unscored rows as rewards of 0: in the batch's spread, and under RLOO's KL term."""
        if self.variable("rewards").isnan().any():  # a later release has left them out by itself
            return []
        everyones = self.variable("all_process_advantages")
        kept = sorted(set(range(len(everyones))) - set(rows))
        if kept and self.scales_over_the_batch:
            if getattr(self.trainer, "scale_rewards", None) == "batch" and not self.scales_each_function:
                rewards = self.variable("rewards")
                everyones = everyones * (rewards.std() + _EPSILON) / (rewards[kept].std() + _EPSILON)
            else:
                everyones = (everyones - everyones[kept].mean()) / (everyones[kept].std() + _EPSILON)
        local = _advantages.zeroed(everyones, rows)[self._local.start : self._local.stop]
        return [set_item(result, "advantages", local)]

    def _what_comes_later(self) -> tuple[str, ...]:
        return LOSS if self.call and _callers.has_last_word(self.call) else (GENERATE, *LOSS)

    @functools.cached_property
    def _has_trls_advantages(self) -> bool:
        """Return whether TRL's own code made them, and a subclass around it has passed them on as they were."""
        if self.was_announced and self.frame:
            return True
        everyones, local = self.variable("all_process_advantages"), self._local_advantages()
        if everyones is None or local is None or not _origin.is_trls_frame(self.trainer, GENERATE, self.frame):
            return False
        made = everyones[self._local.start : self._local.stop]
        return bool(made.shape == local.shape and ((made == local) | (made.isnan() & local.isnan())).all())

    @functools.cached_property
    def _local(self) -> range:
        rank, size = self.trainer.accelerator.process_index, len(self.by_function) // self.processes
        return range(rank * size, (rank + 1) * size)

    def _local_advantages(self) -> Any:
        local = self.result.get("advantages") if isinstance(self.result, Mapping) else None
        return local if getattr(local, "shape", ())[:1] == (len(self._local),) and hasattr(local, "isnan") else None

    def _among_all_rows(self, local: Sequence[Any] | None) -> list[Any] | None:
        if local is None or len(local) != len(self._local):
            return None
        return [None] * self._local.start + list(local) + [None] * (len(self.by_function) - self._local.stop)
