"""The gap between vLLM's log-probs and GRPO's, which TRL has gathered for its metrics by the time of the loss."""

from rlguard.adapters.torch import _gap
from rlguard.adapters.trl._targets import stable
from rlguard.events import EngineGap
from rlguard.patch.call import Call
from rlguard.patch.guard import RUN, HookBody, guard, instance

_METRIC = "sampling/sampling_logp_difference/mean"


@guard(
    stable("GRPO", "compute_loss"),
    emits=[EngineGap],
    subclasses=True,
    fast_path=lambda args, _: not args[0].use_vllm,
    run_of=instance,
)
def loss(call: Call) -> HookBody:
    yield RUN
    trainer = call.instance
    ends_a_step = trainer.model.training and trainer.accelerator.sync_gradients
    if gaps := ends_a_step and getattr(trainer, "use_vllm", False) and trainer._metrics["train"].get(_METRIC):
        plain = _gap.is_plain(trainer.args) and not trainer.args.generation_kwargs
        step = trainer.state.global_step + 1
        call.emit(EngineGap(step=step, trainer=call.run.name, absolute_gap=gaps[-1], plain_sampling=plain))
