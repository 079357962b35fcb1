"""Reads and repairs the micro-batches on their way through `compute_advantages_and_returns`.

A row's number is its place in the order of generation, where the responses to one prompt are adjacent.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _sources
from rlguard.adapters.openrlhf import _loop
from rlguard.adapters.openrlhf._flags import flag, value
from rlguard.adapters.torch import _advantages
from rlguard.events import Baseline
from rlguard.patch.call import Call
from rlguard.rules.repairs import Edits, set_attribute

_BASELINES: dict[str, Baseline] = {
    **dict.fromkeys(("group_norm", "dr_grpo", "rloo"), "group"),
    **dict.fromkeys(("gae", "reinforce", "reinforce_baseline", "flash_reinforce"), "batch"),
}
_CLIPS_RAW_REWARDS = ("gae", "reinforce")
_OWN_LOGS = {"reward", "score", "return", "kl", "logprobs_diff", "group_reward_std", "truncated"}
_OWN_LOGS |= {"response_length", "total_length", "response_clip_ratio"}
_HELPERS = ("compute_reward", "apply_length_penalties")
_METHODS = ("get_advantages_and_returns", "get_cumulative_returns", "make_experience_batch")


class ScoredBatch:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._parts: list[Any] = call["experiences"]
        self._args = call.instance.strategy.args
        self._estimator = value(self._args, "algo.advantage.estimator")
        self._places = [(at, row) for at, part in enumerate(self._parts) for row in range(len(part.sequences))]
        """For each row, its micro-batch and its place there."""
        self._indexed = getattr(self._parts[0], "index", None) is not None
        if self._indexed:
            self._places.sort(key=lambda place: self._parts[place[0]].index[place[1]])
        self._kl_terms = self._column(self._kl_of) if _loop.has_kl_in_reward(call.instance) else None

    def fields(self) -> dict[str, Any]:
        """All but the rewards, which the length penalties have yet to change."""
        call, samples = self._call, value(self._args, "rollout.n_samples_per_prompt")
        names = {"reward_code": _loop.reward_source(self._args), "samples": flag("rollout.n_samples_per_prompt")}
        if self._estimator == "group_norm":
            names["no_scaling"] = f"{flag('algo.advantage.estimator')} dr_grpo"
        return {
            "step": _loop.step(call),
            "groups": [row // samples for row in range(len(self._places))],
            "lengths": lambda: self._column(lambda part: part.action_mask.sum(dim=-1).tolist()),
            "ids": lambda: self._column(_response_ids),
            "prompt_ids": lambda: self._column(_loop.prompt_ids),
            "tokenizer": getattr(call.instance, "tokenizer", None),
            "stop_reasons": self._stop_reasons,
            "kl_in_reward": self._kl_terms is not None,
            "kl_terms": self._kl_terms,
            "baseline": _BASELINES.get(self._estimator, "own"),
            "source_rows": self._source_rows,
            "names": names,
            "users_code": self._users_code,
        }

    def rewards(self) -> list[float]:
        rewards = self._column(lambda part: rewards_of(part).flatten().tolist())
        if (penalty := value(self._args, "reward.stop_properly_penalty_coef") or 0) < 0:  # it replaces the reward
            reasons = self._stop_reasons() or [""] * len(rewards)
            rewards = [penalty if reason == "length" else each for each, reason in zip(rewards, reasons, strict=True)]
        if self._estimator in _CLIPS_RAW_REWARDS and (limits := value(self._args, "reward.clip_range")):
            rewards = [each if math.isnan(each) else min(max(each, limits[0]), limits[1]) for each in rewards]
        return rewards

    def outcome(self) -> dict[str, Any]:
        """Return the further fields of a batch that has its advantages."""
        return {
            "advantages": self.advantages,
            "advantages_before_kl": self.advantages_before_kl,
            "any_advantage": lambda: any(
                _advantages.any_counts(each.advantages, each.action_mask) for each in self._parts
            ),
            "no_loss_tokens": lambda: not any(each.action_mask.any() for each in self._parts),
            "extra_scores": self._extra_scores,
            "dataset_size": lambda: len(rows) if (rows := _loop.prompt_set(self._call)) is not None else None,
            "shuffled": True,
        }

    def advantages(self) -> list[float]:
        return self._column(lambda part: _advantages.furthest_from_zero(part.advantages, part.action_mask))

    def advantages_before_kl(self) -> list[float] | None:
        """A row's logged return is its reward less the baseline, plus its KL term. Half precision would blur that."""
        if self._kl_terms is None or any(part.info["return"].element_size() < 4 for part in self._parts):
            return None
        returns = self._column(lambda part: part.info["return"].tolist())
        return [whole - term for whole, term in zip(returns, self._kl_terms, strict=True)]

    def zero(self, rows: Sequence[int]) -> Edits:
        """Take these rows' advantages away, except for what the KL term has added."""
        false = dict(zip(self._places, self.advantages_before_kl() or (), strict=False))
        edits = []
        for at, own in self._by_part(rows).items():
            part = self._parts[at]
            for name in ("advantages", "returns"):
                values = getattr(part, name).clone()
                for row in own:
                    values[row] = (values[row] - false[at, row]) * part.action_mask[row] if false else 0
                edits.append(set_attribute(part, name, values))
        return edits

    def leave_out(self, rows: Sequence[int]) -> Edits:
        """The estimator runs on the other rows alone: even a zeroed group would move a batch's mean and spread."""
        spoiled = set(rows)
        kept = [row for row in range(len(self._places)) if row not in spoiled]
        numbers = {self._places[row]: number for number, row in enumerate(kept)}
        # Before rows had an index, all micro-batches had to be of one size.
        pieces = list(self._by_part(kept).items()) if self._indexed else [(at, [row]) for at, row in numbers]
        sound = [_selected(self._parts[at], own, [numbers[at, row] for row in own]) for at, own in pieces]
        results = self._call.rerun(experiences=sound) if sound else []
        logged = dict.fromkeys([*(key for result in results for key in result.info), "return"])
        repaired = [_without_advantage(part, logged) for part in self._parts]
        for (at, own), result in zip(pieces, results, strict=True):
            _write(result, repaired[at], own)
        edits = [
            set_attribute(part, name, each)
            for part, new in zip(self._parts, repaired, strict=True)
            for name, each in vars(new).items()
        ]
        return [*edits, *self._call.with_result(self._parts)]

    def _column(self, read: Callable[[Any], Sequence[Any]]) -> list[Any]:
        columns = [read(part) for part in self._parts]
        return [columns[at][row] for at, row in self._places]

    def _by_part(self, rows: Iterable[int]) -> dict[int, list[int]]:
        found = defaultdict(list)
        for at, row in sorted(self._places[row] for row in rows):
            found[at].append(row)
        return found

    def _kl_of(self, part: Any) -> Any:
        return (-self._call.instance.kl_ctl.value * part.kl * part.action_mask).sum(dim=-1).tolist()

    def _stop_reasons(self) -> list[str] | None:
        flags = self._column(_truncated)
        return None if None in flags else ["length" if each else "stop" for each in flags]

    def _extra_scores(self) -> dict[str, list[float]]:
        def has(part: Any, key: str) -> bool:
            return getattr(part.info.get(key), "shape", None) == (len(part.sequences),)

        keys = [
            key for key in self._parts[0].info if key not in _OWN_LOGS and all(has(part, key) for part in self._parts)
        ]
        return {key: self._column(lambda part, key=key: part.info[key].float().tolist()) for key in keys}  # type: ignore[misc]

    def _source_rows(self) -> list[int | None] | None:
        if any(len(getattr(part, "prompts", ())) != len(part.sequences) for part in self._parts):
            return None
        return _loop.source_rows(self._call, self._column(lambda part: part.prompts))

    def _users_code(self) -> str:
        call = self._call
        if not _callers.has_last_word(call) or not _callers.defined_in(call.wrapped, "openrlhf"):
            return call.target.function_name
        helpers = call.function.__globals__
        patched = (name for name in _HELPERS if name in helpers and not _callers.defined_in(helpers[name], "openrlhf"))
        return next(patched, "") or _callers.first_override(call.instance, _METHODS, "openrlhf")


def rewards_of(part: Any) -> Any:
    return part.rewards if hasattr(part, "rewards") else part.info.get("reward")


def _truncated(part: Any) -> Any:
    flags = getattr(part, "truncated", None)
    flags = part.info.get("truncated") if flags is None else flags
    return [None] * len(part.sequences) if flags is None else flags.tolist()


def _response_ids(part: Any) -> list[list[int]]:
    return _sources.unpadded(part.sequences[:, -part.action_mask.shape[-1] :], part.action_mask)


def _selected(part: Any, rows: list[int], numbers: list[int]) -> Any:
    size = len(part.sequences)

    def select(cells: Any) -> Any:
        if isinstance(cells, dict):
            return {key: select(each) for key, each in cells.items()}
        if isinstance(cells, list) and len(cells) == size:
            return [cells[row] for row in rows]
        return cells[rows] if getattr(cells, "shape", ())[:1] == (size,) else cells

    chosen = copy.copy(part)
    vars(chosen).update(select(vars(part)), index=numbers)
    return chosen


def _without_advantage(part: Any, logged: Iterable[str]) -> Any:
    """The micro-batch as it would leave the estimator if all its rows were left out."""
    import torch

    blank, size = copy.copy(part), len(part.sequences)
    blank.advantages = torch.zeros_like(part.action_log_probs, dtype=torch.float32)
    # A return that equals the value gives the critic no gradient.
    blank.returns = blank.advantages.clone() if part.values is None else part.values.to(torch.float32, copy=True)
    blank.info = part.info | {key: torch.zeros(size) for key in logged if key not in part.info}
    for key in blank.info.keys() & {"reward", "score"}:
        blank.info[key] = blank.info[key].float().nan_to_num(0.0, 0.0, 0.0)
    if hasattr(part, "rewards"):
        blank.rewards = part.rewards.float().nan_to_num(0.0, 0.0, 0.0)
    blank.kl = None
    return blank


def _write(result: Any, blank: Any, rows: list[int]) -> None:
    pairs = [(vars(result), vars(blank), name) for name in ("advantages", "returns", "rewards")]
    pairs += [(result.info, blank.info, key) for key in ("reward", "return", "group_reward_std")]
    for source, target, key in pairs:
        if key in source:
            target[key][rows] = source[key].to(target[key].dtype).reshape(target[key][rows].shape)
