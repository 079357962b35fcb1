"""Gives the Rollouts of Online DPO, SDPO and AsyncGRPO, as far as a rule applies to each."""

import math
from collections.abc import Sequence

from rlguard.adapters import _callers
from rlguard.adapters.transformers import _origin, _scores
from rlguard.adapters.trl._targets import ASYNC_REWARDS, ONLINE_DPO_REWARDS, SDPO_REWARDS, moved
from rlguard.events import EarlyRollouts, Rollouts
from rlguard.patch.guard import RUN, Call, HookBody, guard, instance
from rlguard.rules.repairs import Edits, Remedy


@guard(*moved("online_dpo", "OnlineDPO", "training_step"), emits=[Rollouts], run_of=instance)
def online_dpo(call: Call) -> HookBody:
    """It only compares two rewards, so an infinite one does no harm, and there is no early event."""
    trainer = call.instance
    yield RUN
    margins = trainer.stats.get("objective/scores_margin")
    if "rewards" not in call.notes or not margins:  # a judge gives no scores
        return
    rewards, ids = call.notes["rewards"], call.notes["ids"]
    event = Rollouts(
        step=trainer.state.global_step + 1,
        rewards=rewards.tolist,
        groups=[row % (len(rewards) // 2) for row in range(len(rewards))],
        lengths=lambda: [len(each) for each in ids],
        ids=lambda: [[int(token) for token in each] for each in ids],
        tokenizer=trainer.processing_class,
        baseline="group",
        # The rewards are this rank's. The margin of chosen over rejected is the mean of all ranks, and never negative.
        other_signal=margins[-1] != 0,
        users_code=lambda: _origin.users_code(trainer, "training_step"),
        in_order=lambda: _scores.is_in_order(trainer),
    )
    call.emit(event)


@online_dpo.also(*ONLINE_DPO_REWARDS, reads=["completion_ids_list"], inner=True)
def online_dpo_rewards(call: Call) -> HookBody:
    yield RUN
    if call.outer:
        call.outer.notes.update(rewards=call.result, ids=call["completion_ids_list"])


@guard(SDPO_REWARDS, emits=[EarlyRollouts], subclasses=True, run_of=instance)
def sdpo(call: Call) -> HookBody:
    yield RUN
    trainer, by_function = call.instance, call.result
    if not by_function.numel():
        return
    training = trainer.model.training
    group = trainer.num_generations if training else trainer.num_generations_eval
    ranks, size = trainer.accelerator.num_processes, len(by_function)
    later = (*_origin.LOSS, "_prepare_training_batch")
    event = EarlyRollouts(
        **_scores.fields(trainer, by_function.tolist(), trainer.reward_weights.tolist()),
        step=trainer.state.global_step + training,
        groups=[row // group for row in range(size)],
        lengths=[None] * size,
        ranks=[row * ranks // size for row in range(size)] if ranks > 1 else None,
        training=training,
        other_signal=True,
        users_code=lambda: (
            _origin.users_code(trainer, *later) if _callers.has_last_word(call) else "_calculate_rewards"
        ),
    )
    call.emit(event, {Remedy.LEAVE_OUT: lambda rows: call.with_result(_scores.unscored(by_function, rows))})


@guard(ASYNC_REWARDS, emits=[EarlyRollouts], reads=["group"], run_of=instance)
def async_grpo(call: Call) -> HookBody:
    """It scores one group at a time, and discards a group that has no score."""
    yield RUN
    loop, group, by_function = call.instance, call["group"], call.result

    def leave_out(rows: Sequence[int]) -> Edits:
        unscored = by_function.copy()
        unscored[:, list(rows)] = math.nan
        return call.with_result(unscored)

    event = EarlyRollouts(
        **_scores.fields(loop, by_function.T.tolist(), [1.0] * len(by_function)),
        step=getattr(group, "model_version", 0),
        groups=[0] * by_function.shape[1],
        lengths=lambda: [len(ids) for ids in group.completions_ids],
        ids=lambda: list(group.completions_ids),
        tokenizer=getattr(loop, "tokenizer", None),
        users_code=lambda: _origin.users_code(loop, "_calculate_rewards", "_score_group", "compute_advantages"),
    )
    call.emit(event, {Remedy.LEAVE_OUT: leave_out})
