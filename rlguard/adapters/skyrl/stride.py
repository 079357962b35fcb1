"""Finds the batches that `_remove_tail_data` cuts short."""

from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.skyrl._layout import PACKAGES, asserts_whole_batches, both
from rlguard.patch.guard import RUN, Call, HookBody, guard, instance
from rlguard.rules.base import Fault
from rlguard.rules.data import batch_stride

_SETTINGS = ("trainer.train_batch_size", "trainer.policy_mini_batch_size", "generator.n_samples_per_prompt")
_MODELS = ("policy", "critic", "ref")


@guard(
    *both("trainer:RayPPOTrainer.__init__"), rules=[batch_stride.RULE], reads=["cfg", "train_dataset"], run_of=instance
)
def at_start(call: Call) -> HookBody:
    """The earliest certain point: the config alone does not say which trainer will run."""
    trainer, cfg = call.instance, call["cfg"]
    # The fully async trainer has its own train(), which never truncates.
    methods = [getattr(trainer, name) for name in ("train", "_remove_tail_data")]
    own_loop = all(_callers.defined_in(each, *PACKAGES) and each.__module__ == call.target.module for each in methods)
    if not own_loop or call["train_dataset"] is None or not cfg.trainer.epochs:
        return
    refilled = cfg.trainer.algorithm.dynamic_sampling.type == "filter"
    fatal = asserts_whole_batches(call) and _callers.defined_in(trainer.convert_to_training_input, *PACKAGES)
    fault = _check(cfg, cfg.trainer.train_batch_size, _configured_dp_sizes(cfg), fatal and not refilled)
    if fault and fault.default == "raise":  # a mere loss is reported when it happens
        yield fault


@guard(*both("trainer:RayPPOTrainer._remove_tail_data"), rules=[batch_stride.RULE], reads=["entries"], run_of=instance)
def at_each_step(call: Call) -> HookBody:
    yield RUN
    trainer, entries = call.instance, call["entries"]
    if len(call.result) < len(entries) and _callers.has_last_word(call):
        groups = {model: getattr(trainer, f"{model}_model", None) for model in _MODELS}
        sizes = {model: group.actor_infos[0].rank.dp_size for model, group in groups.items() if group is not None}
        yield _check(trainer.cfg, len(entries), sizes or {"combined": trainer.dispatch.get_lcm_dp_size()}, False)


def _check(cfg: Any, prompts: int, dp_sizes: dict[str, int], loss_is_fatal: bool) -> Fault | None:
    samples = cfg.generator.n_samples_per_prompt
    return batch_stride.check(prompts, dp_sizes, samples, loss_is_fatal=loss_is_fatal, settings=_SETTINGS)


def _configured_dp_sizes(cfg: Any) -> dict[str, int]:
    trainer = cfg.trainer
    in_use = (True, trainer.critic.model.path, trainer.algorithm.use_kl_loss or trainer.algorithm.use_kl_in_reward)
    return {model: _dp_size(trainer, model) for model, used in zip(_MODELS, in_use, strict=True) if used}


def _dp_size(trainer: Any, model: str) -> int:
    gpus = getattr(trainer.placement, f"{model}_num_nodes") * getattr(trainer.placement, f"{model}_num_gpus_per_node")
    settings = getattr(trainer, model)
    megatron = getattr(settings, "megatron_config", None) if trainer.strategy == "megatron" else None
    if megatron is None:
        per_replica = settings.sequence_parallel_size
    else:
        per_replica = megatron.tensor_model_parallel_size * megatron.pipeline_model_parallel_size
        per_replica *= megatron.context_parallel_size
    return int(max(gpus // per_replica, 1))
