"""Gives the Rollouts of the sync, step-wise and fully async trainers."""

from rlguard.adapters import _callers
from rlguard.adapters.skyrl import _prompts, _rewards
from rlguard.adapters.skyrl._layout import PACKAGES, REWARD_SOURCE, both
from rlguard.adapters.skyrl._scored_batch import ScoredBatch, baseline_of, has_teacher
from rlguard.adapters.torch import _advantages
from rlguard.events import EarlyRollouts, Rollouts
from rlguard.patch.guard import RUN, Call, HookBody, guard, instance
from rlguard.rules.repairs import Remedy


@guard(
    *both("trainer:RayPPOTrainer.compute_advantages_and_returns"),
    emits=[Rollouts, EarlyRollouts],
    reads=["data"],
    subclasses=True,
    run_of=instance,
)
def advantages(call: Call) -> HookBody:
    """Only here are the rewards final: a subclass may shape them at any earlier stage, as distillation does."""
    trainer, baseline = call.instance, baseline_of(call)
    memory, teacher = call.memory(trainer), has_teacher(trainer)
    before_kl, stop_reasons = memory.pop("before KL", None), memory.pop("stop reasons", None)
    if baseline != "own":
        batch = ScoredBatch(call, call["data"])
        fields = batch.fields(before_kl, stop_reasons)
        early = EarlyRollouts(**fields, baseline=baseline, other_signal=teacher)
        call.emit(early, {Remedy.LEAVE_OUT: batch.leave_out})
        yield RUN
    else:  # the user's code may change the rewards or cope with them, so its result is awaited
        yield RUN
        if "uids" not in getattr(call.result, "metadata", ()) or not {"rewards", "advantages"} <= call.result.keys():
            reason = "its advantages come in a form that rlguard cannot read"
            call.run.coverage.cannot_watch(type(trainer), reason, "rewards")
            return
        batch = ScoredBatch(call, call.result)
        overridden = not _callers.defined_in(call.function, *PACKAGES)
        fields = batch.fields(None if overridden else before_kl, stop_reasons)
        remedies = {Remedy.ZERO: batch.zero} | ({} if overridden else {Remedy.LEAVE_OUT: batch.leave_out})
        call.emit(EarlyRollouts(**fields, baseline="own", other_signal=teacher, advantages=batch.advantages), remedies)
    event = Rollouts(
        **fields,
        baseline="other" if teacher else baseline,
        advantages=batch.advantages,
        any_advantage=lambda: _advantages.any_counts(call.result["advantages"], call.result["loss_mask"]),
        no_loss_tokens=lambda: not call.result["loss_mask"].any(),
        all_masked=lambda: batch.all_masked(stop_reasons),
        # A KL term in the reward may be a way to learn from the reference model.
        other_signal=teacher or fields["kl_in_reward"],
    )
    call.run.past.see_responses(event)
    call.emit(event, {Remedy.ZERO: batch.zero})


@advantages.also(*both("trainer:RayPPOTrainer.convert_to_training_input"), reads=["generator_output"])
def stop_reasons(call: Call) -> None:
    call.memory(call.instance)["stop reasons"] = call["generator_output"].get("stop_reasons")


@advantages.also(*both("trainer:RayPPOTrainer.apply_reward_kl_penalty"), reads=["data"])
def rewards_before_kl(call: Call) -> None:
    if _callers.has_last_word(call):  # a subclass's own may put other rewards in their place
        call.memory(call.instance)["before KL"] = call["data"]["rewards"].sum(dim=-1).tolist()


@advantages.also(
    *both("trainer:RayPPOTrainer.handle_dynamic_sampling"),
    emits=[EarlyRollouts],
    reads=["generator_output", "uids"],
    run_of=instance,
)
def discarded_groups(call: Call) -> HookBody:
    """Dynamic sampling takes a group with a NaN for a tie, and discards it unsaid."""
    yield RUN
    trainer, output, uids = call.instance, call["generator_output"], call["uids"]
    discards = call.result[2] or trainer.cfg.trainer.algorithm.dynamic_sampling.type == "filter"
    if discards and (totals := _rewards.totals(output["rewards"])):
        event = EarlyRollouts(
            rewards=totals,
            groups=list(uids),
            lengths=lambda: [len(ids) for ids in output["response_ids"]],
            source_rows=lambda: _prompts.source_rows(trainer.train_dataset, uids),
            names={"reward_code": REWARD_SOURCE},
        )
        call.emit(event)
