"""Reads and repairs a training batch on its way through `compute_advantages_and_returns`."""

import sys
from collections.abc import Sequence
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _sources
from rlguard.adapters.skyrl import _prompts
from rlguard.adapters.skyrl._layout import PACKAGES, REWARD_SOURCE
from rlguard.adapters.torch import _advantages
from rlguard.events import Baseline
from rlguard.patch.call import Call
from rlguard.rules.repairs import Edits, set_item

_BASELINES: dict[str, Baseline] = {
    "grpo": "group",
    "rloo": "group",
    "maxrl": "group",
    "gae": "batch",
    "reinforce++": "batch",
}


def baseline_of(call: Call) -> Baseline:
    if not _callers.defined_in(call.function, *PACKAGES):
        return "own"
    return _BASELINES.get(call.instance.cfg.trainer.algorithm.advantage_estimator, "own")


def has_teacher(trainer: Any) -> bool:
    return hasattr(trainer, "teacher_client")


class ScoredBatch:
    """The event has one row for each trajectory. In a step-wise run that is its last step, as only that is scored."""

    def __init__(self, call: Call, data: Any) -> None:
        self._call = call
        self._data = data
        self._uids = data.metadata["uids"]
        self._size = len(self._uids) - data.metadata.get("pad_size", 0)
        last_steps = data.metadata.get("is_last_step")
        if last_steps is None:
            last_steps = data.get("is_last_step")
        step_wise = last_steps is not None and call.instance.cfg.generator.step_wise_trajectories
        self._rows = [row for row in range(self._size) if not step_wise or last_steps[row]]

    def fields(self, before_kl: list[float] | None, stop_reasons: list[str] | None) -> dict[str, Any]:
        trainer, data = self._call.instance, self._data
        rewards, kl_terms = self._scored(data["rewards"].sum(dim=-1).tolist()), None
        if before_kl is not None and len(before_kl) == len(self._uids):
            scores = self._scored(before_kl)
            rewards, kl_terms = scores, [reward - score for reward, score in zip(rewards, scores, strict=True)]
        groups = self._scored(self._uids)
        return {
            "step": trainer.global_step,
            "rewards": rewards,
            "groups": groups,
            "lengths": lambda: self._scored(data["response_mask"].sum(dim=-1).long().tolist()),
            "ids": self._ids,
            "prompt_ids": self._prompt_ids,
            "tokenizer": trainer.tokenizer,
            "stop_reasons": self._scored(stop_reasons) if len(stop_reasons or ()) == self._size else None,
            "kl_in_reward": bool(trainer.cfg.trainer.algorithm.use_kl_in_reward),
            "kl_terms": kl_terms,
            "source_rows": lambda: _prompts.source_rows(trainer.train_dataset, groups),
            "names": self._names,
            "users_code": self._users_code,
        }

    def advantages(self) -> list[float]:
        result = self._call.result
        return self._scored(_advantages.furthest_from_zero(result["advantages"], result["loss_mask"]))

    def all_masked(self, stop_reasons: list[str] | None) -> bool:
        cut_off = bool(stop_reasons) and "stop" not in (stop_reasons or ())
        masking = self._call.instance.cfg.generator.apply_overlong_filtering
        return bool(masking and cut_off and not self._data["loss_mask"].any())

    def zero(self, rows: Sequence[int]) -> Edits:
        result, whole = self._call.result, self._whole_groups(rows)
        return [set_item(result, key, _advantages.zeroed(result[key], whole)) for key in ("advantages", "returns")]

    def leave_out(self, rows: Sequence[int]) -> Edits:
        call, data, whole = self._call, self._data, self._whole_groups(rows)
        sound = data.select(list(data))
        # A masked row's NaN would still reach the loss, so the rewards go as well.
        sound["rewards"] = _advantages.zeroed(data["rewards"], whole)
        if not has_teacher(call.instance):
            sound["loss_mask"] = _advantages.zeroed(data["loss_mask"], whole)
        if baseline_of(call) == "group":
            return call.with_result(call.rerun(data=sound))
        # Whitening goes by this mask, and even a zeroed group would move the others.
        if len(rows) < len(self._rows):
            sound["response_mask"] = _advantages.zeroed(data["response_mask"], whole)
        result = call.rerun(data=sound)
        result["response_mask"] = data["response_mask"]
        result["advantages"] = _advantages.zeroed(result["advantages"], whole)
        return call.with_result(result)

    def _scored(self, values: Any) -> list[Any]:
        return [values[row] for row in self._rows]

    def _whole_groups(self, rows: Sequence[int]) -> list[int]:
        """Return these groups' rows with all their steps, and the padding rows that are copies of a spoiled row."""
        uids = {self._uids[self._rows[row]] for row in rows}
        padding = range(self._size, len(self._uids))
        copies = [row for row in padding if not self._data["rewards"][row].isfinite().all()]
        return [row for row in range(self._size) if self._uids[row] in uids] + copies

    def _ids(self) -> list[list[int]]:
        mask = self._data["response_mask"].bool()
        responses = self._data["sequences"][:, -mask.shape[1] :]
        return [responses[row][mask[row]].tolist() for row in self._rows]

    def _prompt_ids(self) -> list[list[int]]:
        tokens = self._scored(_sources.unpadded(self._data["sequences"], self._data["attention_mask"]))
        return [ids[: len(ids) - len(response)] for ids, response in zip(tokens, self._ids(), strict=True)]

    def _names(self) -> dict[str, str]:
        algorithm = self._call.instance.cfg.trainer.algorithm
        names = {
            "reward_code": REWARD_SOURCE,
            "max_length": "generator.sampling_params.max_generate_length",
            "samples": "generator.n_samples_per_prompt",
            "loss_mask": "the loss_masks that the generator returns",
            "mask_truncated": "generator.apply_overlong_filtering",
        }
        if algorithm.advantage_estimator == "grpo" and algorithm.grpo_norm_by_std:
            names["no_scaling"] = "trainer.algorithm.grpo_norm_by_std=false"
        return names

    def _users_code(self) -> str:
        if not _callers.has_last_word(self._call):
            return self._call.target.function_name
        losses = sys.modules[self._call.target.module].ppo_utils.PolicyLossType
        loss = self._call.instance.cfg.trainer.algorithm.policy_loss_type
        return "" if any(loss == each.value for each in losses) else "policy loss"
