"""Works out from its config how verl divides a step's rows among its workers."""

import importlib.util
import math
from collections.abc import Generator, Iterator
from typing import Any

from rlguard.adapters.verl import _trainer
from rlguard.events import Division
from rlguard.rules.base import Fault
from rlguard.rules.data import batch_stride

BATCH, SAMPLES = "data.train_batch_size", "actor_rollout_ref.rollout.n"
_ACTOR, _ROLLOUT, _REF = (f"actor_rollout_ref.{name}" for name in ("actor", "rollout", "ref"))
MINI, MICRO = f"{_ACTOR}.ppo_mini_batch_size", f"{_ACTOR}.ppo_micro_batch_size_per_gpu"
_WORKERS = f"{_ROLLOUT}.agent.num_workers"
_GPUS = "the number of GPUs"
_ASSERTS = "an assertion fails {}"


def ranks(model: str) -> str:
    return f"the {model.rpartition('.')[2]}'s data-parallel size"


class Layout:
    def __init__(self, config: Any, *, reference: bool, critic: bool) -> None:
        self._config = config
        self._queue = _trainer.uses_queue(config)
        # The older workers divide unevenly and pad every row. The engine workers insist on equal parts.
        has_older = importlib.util.find_spec("verl.workers.fsdp_workers") is not None
        self._engines = not has_older or self._get("trainer.use_legacy_worker_impl") == "disable"
        scorers = {_REF: reference, _ROLLOUT: not self._get("algorithm.rollout_correction.bypass_mode")}
        self._scorers = [name for name, is_used in scorers.items() if is_used]
        self._trained = [_ACTOR, "critic"] if critic else [_ACTOR]
        gpus = self._get("trainer.n_gpus_per_node") * self._get("trainer.nnodes")
        names = [BATCH, SAMPLES, MINI, MICRO, _WORKERS, "data.gen_batch_size", "critic.ppo_mini_batch_size"]
        names += [f"{scorer}.log_prob_micro_batch_size_per_gpu" for scorer in self._scorers]
        sizes = {name: self._get(name) for name in names} | {_GPUS: gpus}
        sizes |= {ranks(model): gpus // ways for model in (_ACTOR, _REF, "critic") if (ways := self._model_ways(model))}
        self.sizes: dict[str, int] = {name: size for name, size in sizes.items() if type(size) is int and size > 0}

    def divisions(self) -> list[Division]:
        """Only those whose sizes are all known."""
        found = [*self._among_workers(), *self._into_mini_batches(), *self._for_log_probs()]
        if not self._get(f"{_ACTOR}.use_dynamic_bsz"):
            found += [Division((BATCH, SAMPLES), (_GPUS,)), *self._into_micro_batches()]
        return [division for division in found if self.sizes.keys() >= {*division.dividend, *division.divisor}]

    def token_budgets(self) -> Generator[Fault | None, bool, None]:
        lengths = [f"{_ROLLOUT}.prompt_length", f"{_ROLLOUT}.response_length"]
        longest = sum(map(self._get, lengths))
        same = longest == self._get("data.max_prompt_length") + self._get("data.max_response_length")
        named = "data.max_prompt_length plus data.max_response_length" if same else " plus ".join(lengths)
        budgets = [(_ACTOR, f"{_ACTOR}.use_dynamic_bsz", f"{_ACTOR}.ppo_max_token_len_per_gpu")]
        budgets += [
            (_weights_of(each), f"{each}.log_prob_use_dynamic_bsz", f"{each}.log_prob_max_token_len_per_gpu")
            for each in self._scorers
        ]
        if "critic" in self._trained and not self._engines:
            budgets += [("critic", "critic.use_dynamic_bsz", "critic.ppo_max_token_len_per_gpu")]
        said = set()  # the other budgets default to the actor's
        for model, switch, name in budgets:
            if self._get(switch) and (budget := self._get(name)) and budget not in said and self._model_ways(model):
                certain = not self._engines and self._is_fsdp(model)
                fault = batch_stride.token_budget(
                    name, budget, longest, named, ways=self._sequence_ways(model), certain=certain
                )
                if fault:
                    said.add(budget)
                    yield fault

    def _among_workers(self) -> Iterator[Division]:
        from verl.protocol import DataProtoConfig

        own = self._get(f"{_ROLLOUT}.agent.agent_loop_manager_class") or DataProtoConfig.auto_padding
        # ReMax adds a greedy response for each prompt.
        plain = self._get("algorithm.adv_estimator") != "remax"
        if self._get(f"{_ROLLOUT}.mode") == "async" and plain and not (self._queue or own):
            batch = BATCH if self._trains_what_it_loads() else "data.gen_batch_size"
            yield Division(
                (batch, SAMPLES), (_WORKERS,), _ASSERTS.format("in the first rollout"), True, (_WORKERS, batch)
            )

    def _into_mini_batches(self) -> Iterator[Division]:
        for model in self._trained if self._engines else ():
            mini, harm = f"{model}.ppo_mini_batch_size", _ASSERTS.format("in the first update")
            yield Division((mini, SAMPLES), (ranks(model),), harm, self._is_fsdp(model), (mini,))
            # V1 fills the last mini-batch with padding.
            if self._trains_what_it_loads():
                yield Division((BATCH,), (mini,), "" if self._queue else harm, True, (mini, BATCH))

    def _into_micro_batches(self) -> Iterator[Division]:
        sizes = self.sizes
        if {MINI, SAMPLES, MICRO, ranks(_ACTOR)} <= sizes.keys() and (self._engines or self._is_fsdp(_ACTOR)):
            uneven = sizes[MINI] * sizes[SAMPLES] // sizes[ranks(_ACTOR)] % sizes[MICRO]
            harm = _ASSERTS.format("in the first update" if self._engines else "as the workers start") if uneven else ""
            yield Division((MINI, SAMPLES), (ranks(_ACTOR), MICRO), harm, self._is_fsdp(_ACTOR), (MICRO, MINI))

    def _for_log_probs(self) -> Iterator[Division]:
        if not (self._engines and self._trains_what_it_loads()) or (self._queue and not self._is_never_padded()):
            return
        dynamic = {_ROLLOUT: f"{_ACTOR}.use_dynamic_bsz", _REF: f"{_REF}.log_prob_use_dynamic_bsz"}
        for scorer in self._scorers:
            # With an adapter, the actor also serves as the reference, and with its own settings.
            if not self._get(dynamic[scorer]) and (scorer == _ROLLOUT or not self._has_adapter()):
                micro, model = f"{scorer}.log_prob_micro_batch_size_per_gpu", _weights_of(scorer)
                harm = _ASSERTS.format("after the first rollout")
                yield Division((BATCH, SAMPLES), (ranks(model), micro), harm, self._is_fsdp(model), (micro, BATCH))

    def _is_never_padded(self) -> bool:
        minis = (self.sizes.get(f"{model}.ppo_mini_batch_size", 1) for model in self._trained)
        whole = self.sizes.get(BATCH, 0) % math.lcm(*minis) == 0
        synchronous = self._get("trainer.v1.trainer_mode") in (None, "sync")
        return whole and synchronous and not _trainer.has_own_agent_loop(self._config)

    def _trains_what_it_loads(self) -> bool:
        return self._queue or self._get("data.gen_batch_size") in (None, self._get(BATCH))

    def _has_adapter(self) -> bool:
        return any(
            self._get(f"actor_rollout_ref.model.{name}") for name in ("lora_rank", "lora.rank", "lora_adapter_path")
        )

    def _is_fsdp(self, model: str) -> bool:
        """Megatron's arithmetic has been read but not run, so there a finding only warns."""
        return self._strategy(model) in ("fsdp", "fsdp2")

    def _strategy(self, model: str) -> Any:
        return self._get(f"{model}.strategy") or self._get(f"{_ACTOR}.strategy")

    def _sequence_ways(self, model: str) -> int:
        if self._strategy(model) == "megatron":
            return int(self._get(f"{model}.megatron.context_parallel_size") or 1)
        places = (model, f"{model}.fsdp_config", f"{model}.fsdp", f"{model}.model.fsdp_config")
        return int(max(self._get(f"{place}.ulysses_sequence_parallel_size") or 1 for place in places))

    def _model_ways(self, model: str) -> int | None:
        """Return the GPUs that share one row. None for an engine whose layout is unknown."""
        if self._strategy(model) == "megatron":
            ways = (self._get(f"{model}.megatron.{kind}_model_parallel_size") or 1 for kind in ("tensor", "pipeline"))
            return self._sequence_ways(model) * int(math.prod(ways))
        return self._sequence_ways(model) if self._is_fsdp(model) else None

    def _get(self, path: str) -> Any:
        return _trainer.setting(self._config, path)


def _weights_of(scorer: str) -> str:
    """The `rollout` section holds the settings with which the actor works out its log-probs."""
    return _ACTOR if scorer == _ROLLOUT else scorer
