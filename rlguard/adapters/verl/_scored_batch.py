"""Gives the fields of Rollouts for a DataProto on its way through `compute_advantage`, and repairs it."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from rlguard.adapters.datasets import _sources
from rlguard.adapters.torch import _advantages
from rlguard.adapters.verl import _queue, _rollouts, _trainer
from rlguard.adapters.verl._names import REWARD_FUNCTION
from rlguard.events import Baseline
from rlguard.patch.call import Call
from rlguard.rules.repairs import Edits, set_item

_SCALED = {"grpo", "grpo_vectorized", "grpo_passk"}
_GROUP_RELATIVE = {*_SCALED, "rloo", "rloo_vectorized", "opo", "gpg"}
_BATCH_RELATIVE = {"gae", "reinforce_plus_plus", "reinforce_plus_plus_baseline"}
_REWARDS = ("token_level_rewards", "token_level_scores", "reward_baselines")


class ScoredBatch:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._data = data = call["data"]
        self._estimator = getattr(call["adv_estimator"], "value", call["adv_estimator"])
        uids = data.non_tensor_batch.get("uid")
        self._uids: list[Any] = list(range(len(data))) if uids is None else uids.tolist()
        self._rows = self._real_rows()
        """It gives, for each row of the event, its row in the batch."""

    @property
    def baseline(self) -> Baseline:
        if self._estimator in _GROUP_RELATIVE:
            return "group"
        if self._estimator in _BATCH_RELATIVE:
            return "batch"
        built_in = self._call.function.__globals__["AdvantageEstimator"]
        return "other" if any(self._estimator == each.value for each in built_in) else "own"

    @property
    def has_teacher(self) -> bool:
        return bool(_trainer.setting(_trainer.of(self._call), "config.distillation.enabled"))

    def fields(self) -> dict[str, Any]:
        rewards, kl_terms = self._rewards_and_kl_terms()
        names = {"reward_code": REWARD_FUNCTION, "source_row": "extra_info.index"}
        names |= {"samples": "actor_rollout_ref.rollout.n", "max_length": "data.max_response_length"}
        names["loss_mask"] = "the response_mask that the agent loop returns, and rejection sampling"
        if self._estimator in _SCALED and self._scales():
            names["no_scaling"] = "algorithm.norm_adv_by_std_in_grpo=False"
        return {
            "step": getattr(_trainer.of(self._call), "global_steps", None),
            "rewards": tuple(self._real(rewards)),
            "groups": tuple(self._real(self._uids)),
            "lengths": lambda: self._real(self._response_tokens().sum(dim=-1).tolist()),
            "ids": self._ids,
            "prompt_ids": self._prompt_ids,
            "tokenizer": getattr(_trainer.of(self._call), "tokenizer", None),
            "kl_in_reward": kl_terms is not None,
            "kl_terms": kl_terms and self._real(kl_terms),
            "baseline": self.baseline,
            "source_rows": self._source_rows,
            "names": names,
            "users_code": lambda: _trainer.users_code(self._call),
        }

    def outcome(self) -> dict[str, Any]:
        """Return the further fields of a batch that has its advantages."""
        trainer, result = _trainer.of(self._call), self._call.result.batch
        mask = result["response_mask"]
        return {
            "advantages": self.advantages,
            "any_advantage": lambda: _advantages.any_counts(result["advantages"], mask),
            "no_loss_tokens": lambda: not mask.any(),
            "stop_reasons": self._stop_reasons,
            "extra_scores": self._extra_scores,
            "dataset_size": lambda: len(trainer.train_dataset) if hasattr(trainer, "train_dataset") else None,
            "shuffled": lambda: bool(_trainer.setting(trainer, "config.data.shuffle")),
            "in_order": lambda: (
                not _trainer.setting(trainer, "config.data.shuffle")
                or bool(_trainer.setting(trainer, "config.data.sampler.class_path"))
            ),
        }

    def advantages(self) -> Sequence[float] | None:
        if self._call.result is not self._data:  # PF-PPO has drawn other rows
            return None
        values, mask = self._data.batch["advantages"], self._data.batch["response_mask"]
        # These estimators give a row one value, and its first token nearly always counts.
        if self.baseline == "group" and all(mask.select(1, 0).tolist()):
            return tuple(self._real(values.select(1, 0).tolist()))
        return self._real(_advantages.furthest_from_zero(values, mask))

    def zero(self, rows: Sequence[int]) -> Edits:
        batch, rows = self._data.batch, [self._rows[row] for row in rows]
        return [set_item(batch, key, _advantages.zeroed(batch[key], rows)) for key in ("advantages", "returns")]

    def leave_out(self, rows: Sequence[int]) -> Edits:
        """verl's estimator runs on the other rows alone: even a zeroed group would move a batch's mean and spread."""
        call, data, batch = self._call, self._data, self._data.batch
        spoiled = [self._rows[row] for row in rows]
        kept = sorted(set(range(len(data))) - set(spoiled))
        mask = batch["response_mask"] if "response_mask" in batch else self._response_tokens()
        advantages = batch["token_level_rewards"].new_zeros(batch["token_level_rewards"].shape)
        # A return that equals the value gives the critic no gradient.
        returns = batch["values"].to(advantages.dtype, copy=True) if "values" in batch else advantages.clone()
        if len(rows) < len(self._rows):
            sound = data.select_idxs(kept)
            result = call.rerun(data=sound)
            if result is not sound:
                # PF-PPO returns rows drawn with replacement, so drawing some again restores the size.
                return call.with_result(result.select_idxs([row % len(result) for row in range(len(data))]))
            advantages, returns = advantages.to(result.batch["advantages"]), returns.to(result.batch["returns"])
            advantages[kept], returns[kept] = result.batch["advantages"], result.batch["returns"]
        values = {"advantages": advantages, "returns": returns, "response_mask": mask}
        for key in _REWARDS:
            if key in batch:
                values[key] = batch[key].clone()
                values[key][spoiled] = batch[key][spoiled].nan_to_num(0.0, 0.0, 0.0)
        logged = call.outer.with_follow_up(lambda outer: _queue.finite_rewards(outer["batch"])) if call.outer else []
        return [*(set_item(batch, key, value) for key, value in values.items()), *call.with_result(data), *logged]

    def _real_rows(self) -> Sequence[int]:
        """V1 fills a batch with masked rows, which share one uid."""
        rows, batch = range(len(self._uids)), self._data.batch
        padding = {uid for uid in set(self._uids) if isinstance(uid, str) and uid.startswith("pad")}
        if not padding or "response_mask" not in batch:
            return rows
        return [row for row in rows if self._uids[row] not in padding or batch["response_mask"][row].any()]

    def _real(self, values: list[Any]) -> list[Any]:
        return values if len(values) == len(self._rows) else [values[row] for row in self._rows]

    def _rewards_and_kl_terms(self) -> tuple[list[float], list[float] | None]:
        batch = self._data.batch
        rewards, kl_terms = batch["token_level_rewards"].sum(dim=-1).tolist(), None
        if "ref_log_prob" in batch and batch.get("token_level_scores", None) is not None:
            declared = self._has("config") and _trainer.setting(self._call["config"], "use_kl_in_reward")
            # Without a KL term, what differs from the scores is a subclass's shaping, and so the final reward.
            if declared or not self._log_probs_are_finite(rewards):
                scores = batch["token_level_scores"].sum(dim=-1).tolist()
                rewards, kl_terms = scores, [reward - score for reward, score in zip(rewards, scores, strict=True)]
        if "reward_baselines" in batch:  # ReMax has the same function score a greedy response
            pairs = zip(rewards, batch["reward_baselines"].tolist(), strict=True)
            rewards = [reward if math.isfinite(greedy) else greedy for reward, greedy in pairs]
        return rewards, kl_terms

    def _log_probs_are_finite(self, rewards: list[float]) -> bool:
        batch = self._data.batch
        keys = [key for key in ("old_log_probs", "ref_log_prob") if key in batch]
        return math.isfinite(sum(rewards)) or all(batch[key].isfinite().all() for key in keys)

    def _scales(self) -> bool:
        if self._estimator == "grpo":
            return not self._has("norm_adv_by_std_in_grpo") or bool(self._call["norm_adv_by_std_in_grpo"])
        return self._has("config") and _trainer.setting(self._call["config"], "norm_adv_by_std_in_grpo") is not False

    def _has(self, parameter: str) -> bool:
        code = self._call.function.__code__
        return parameter in code.co_varnames[: code.co_argcount]

    def _response_tokens(self) -> Any:
        """The response mask also hides tool output, so it serves only where verl passes no other."""
        batch = self._data.batch
        if "attention_mask" in batch and "responses" in batch:
            return batch["attention_mask"][:, -batch["responses"].shape[-1] :]
        return batch["response_mask"]

    def _queued(self, name: str) -> list[Any] | None:
        """V1 leaves out the rows of a session but the last, and then the queue's do not match."""
        cells = _queue.cells(self._call.outer["batch"], name) if self._call.outer else None
        return self._real(cells) if cells and len(cells) == len(self._uids) else None

    def _stop_reasons(self) -> list[str] | None:
        limit = _trainer.setting(_trainer.of(self._call), "config.data.max_response_length")
        ids = self._ids() if limit else None
        return None if ids is None else ["length" if len(row) >= limit else "stop" for row in ids]

    def _extra_scores(self) -> dict[str, list[float]]:
        columns, keys = self._data.non_tensor_batch, self._data.meta_info.get("reward_extra_keys")
        if keys is None:
            infos = [(row or {}).get("reward_extra_info") or {} for row in self._queued("extra_fields") or ()]
            extras = {key: [info.get(key) for info in infos] for key in {key for info in infos for key in info}}
        else:
            extras = {key: self._real(columns[key].tolist()) for key in keys if key in columns}
        # Alone, it is the reward under another name.
        return {
            key: [math.nan if each is None else float(each) for each in values]
            for key, values in sorted(extras.items())
            if len(extras) > 1 and key != "score" and all(each is None or isinstance(each, Real) for each in values)
        }

    def _ids(self) -> list[list[int]] | None:
        if "responses" not in self._data.batch:
            return self._queued("responses")
        return self._real(_sources.unpadded(self._data.batch["responses"], self._response_tokens()))

    def _prompt_ids(self) -> list[list[int]] | None:
        batch = self._data.batch
        if "prompts" not in batch or "attention_mask" not in batch:
            return self._queued("prompts")
        return self._real(_sources.unpadded(batch["prompts"], batch["attention_mask"][:, : batch["prompts"].shape[-1]]))

    def _source_rows(self) -> list[int | None] | None:
        infos = self._data.non_tensor_batch.get("extra_info")
        if infos is None and self._call.outer:
            by_uid = _queue.extra_infos(self._call.outer["batch"])
            infos = [by_uid.get(uid) for uid in self._uids]
        if infos is None:
            return None
        return self._real([_rollouts.index_in(info) for info in infos])
