"""Gives the ReferenceGap of OpenRLHF's RL loop and of its DPO, from the first batch."""

from rlguard.adapters.openrlhf import _loop
from rlguard.adapters.openrlhf._flags import value
from rlguard.adapters.torch import _gap
from rlguard.adapters.transformers import _reference
from rlguard.events import ReferenceGap
from rlguard.patch.guard import RUN, Call, HookBody, guard, instance

_DPO = "openrlhf.trainer.dpo_trainer:DPOTrainer"


@guard(f"{_loop.MAKER}.compute_advantages_and_returns", emits=[ReferenceGap], reads=["experiences"], run_of=instance)
def first_rollouts(call: Call) -> None:
    """The reference is always loaded from the actor's path."""
    import torch

    if call.instance.initial_model_group is None or _loop.step(call) != 1 or not (parts := call["experiences"]):
        return
    masks = [part.action_mask.bool() for part in parts]
    if all(part.base_action_log_probs is not None for part in parts):
        sides = ([getattr(part, name) for part in parts] for name in ("action_log_probs", "base_action_log_probs"))
        policy, reference = (torch.cat([each[mask] for each, mask in zip(side, masks, strict=True)]) for side in sides)
        fields = _gap.to_the_reference(policy, reference, torch.ones_like(policy))
    else:  # with the KL term in the reward, only that is kept
        terms = torch.cat([part.kl[mask] for part, mask in zip(parts, masks, strict=True)])
        fields = {"kl": float(terms.float().mean()), "tokens": len(terms)}
    call.emit(ReferenceGap(step=1, **fields, same_weights=True))


@guard(f"{_DPO}.fit", reads=["consumed_samples"], run_of=instance)
def preferences(call: Call) -> None:
    call.notes.update(passes=[], has_resumed=bool(call["consumed_samples"]))


@preferences.also(
    f"{_DPO}.concatenated_forward", emits=[ReferenceGap], reads=["c_mask", "r_mask", "prompt_id_lens"], inner=True
)
def forward_pass(call: Call) -> HookBody:
    """The policy's comes first, and then the reference's."""
    assert call.outer
    trainer, passes = call.instance, call.outer.notes["passes"]
    yield RUN
    passes.append([float(side.detach().float().sum()) for side in call.result[:2]])
    if len(passes) < 2:
        return
    call.has_seen_enough()
    if not call.outer.notes["has_resumed"]:
        tokens = int(call["c_mask"].sum() + call["r_mask"].sum()) - 2 * sum(call["prompt_id_lens"])
        paths = {value(trainer.args, f"{each}.model_name_or_path") for each in ("model", "ref")}
        event = ReferenceGap(
            step=1,
            kl=sum(abs(own - others) for own, others in zip(*passes, strict=True)) / max(tokens, 1),
            tokens=tokens,
            same_weights=lambda: len(paths) == 1 and _reference.has_the_same_weights(trainer.model, trainer.ref_model),
            dropout=lambda: _reference.dropout_in(trainer.model),
        )
        call.emit(event)
