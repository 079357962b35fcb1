"""Gives the Rollouts of OpenRLHF's RL loop, and the gap to vLLM where OpenRLHF has asked for its log-probs."""

import math
from types import SimpleNamespace

from rlguard.adapters.openrlhf import _loop
from rlguard.adapters.openrlhf._flags import value
from rlguard.adapters.openrlhf._scored_batch import ScoredBatch, rewards_of
from rlguard.adapters.torch import _gap
from rlguard.events import EarlyRollouts, EngineGap, Rollouts
from rlguard.patch.guard import RUN, Call, HookBody, Target, frame_of, guard, instance
from rlguard.rules.repairs import Remedy

_TRAINERS = "openrlhf.trainer.ppo_trainer"
STEP = frame_of(
    Target(f"{_TRAINERS}:BasePPOTrainer.train_step", "0.9.10"), local_names=["global_step"], emits=[Rollouts]
)
OLDER_STEP = frame_of(
    Target(f"{_TRAINERS}:PPOTrainer.fit", "0.8.11", "0.8.11", remote=True), local_names=["steps"], emits=[Rollouts]
)


@guard(
    f"{_loop.MAKER}.compute_advantages_and_returns",
    emits=[Rollouts, EarlyRollouts],
    reads=["experiences"],
    run_of=instance,
)
def advantages(call: Call) -> HookBody:
    call.memory(call.instance)["saw a batch"] = True
    scores = [rewards_of(part) for part in call["experiences"]]
    sizes = [len(part.sequences) for part in call["experiences"]]
    if not scores or [None if each is None else each.numel() for each in scores] != sizes:  # `malformed-reward`
        return
    batch = ScoredBatch(call)
    fields = batch.fields()
    remedies = {Remedy.LEAVE_OUT: batch.leave_out, Remedy.ZERO: batch.zero}
    early = batch.rewards()
    call.emit(EarlyRollouts(**fields, rewards=early), remedies)
    yield RUN
    # A KL term in the reward may be a way to learn from the reference model.
    fields |= {"other_signal": fields["kl_in_reward"]}
    fields |= batch.outcome()
    # The length penalties are in now. A repair has logged 0 for what was not finite.
    rewards = [final if math.isfinite(each) else each for each, final in zip(early, batch.rewards(), strict=True)]
    call.run.past.see_responses(event := Rollouts(**fields, rewards=rewards))
    call.emit(event, remedies)


@advantages.also(_loop.MAKE_BATCH, run_of=instance)
def batch_is_made(call: Call) -> HookBody:
    yield RUN
    if not call.memory(call.instance).get("saw a batch"):
        reason = "it makes advantages without OpenRLHF's compute_advantages_and_returns, so no reward is checked"
        call.run.coverage.cannot_watch(type(call.instance), reason, "rewards")


@guard(_loop.EVAL_METRICS, emits=[EarlyRollouts], reads=["eval_dataloader", "samples_list", "n_samples_per_prompt"])
def evaluation(call: Call) -> HookBody:
    yield RUN
    samples, args = (
        call["samples_list"],
        getattr(getattr(call["eval_dataloader"].dataset, "strategy", None), "args", None),
    )
    known = value(args, "reward.remote_url")
    call.emit(
        EarlyRollouts(
            training=False,
            rewards=[float(sample.rewards) for sample in samples],
            groups=[row // call["n_samples_per_prompt"] for row in range(len(samples))],
            lengths=lambda: [int(sample.action_mask.sum()) for sample in samples],
            names={"reward_code": _loop.reward_source(args)} if known else {},
        )
    )


@guard(
    f"{_loop.MAKER}.compute_advantages_and_returns",
    emits=[EngineGap],
    reads=["experiences"],
    run_of=instance,
)
def gap(call: Call) -> None:
    import torch

    parts, args = call["experiences"], call.instance.strategy.args
    sides = [(getattr(part, "rollout_log_probs", None), part.action_log_probs, part.action_mask) for part in parts]
    if not sides or any(engine is None or actor is None or engine.shape != actor.shape for engine, actor, _ in sides):
        return
    sampling = SimpleNamespace(top_p=value(args, "rollout.top_p"), temperature=value(args, "rollout.temperature"))
    call.emit(
        EngineGap(
            step=_loop.step(call),
            **_gap.of_differences(torch.cat([(engine - actor)[mask.bool()] for engine, actor, mask in sides])),
            plain_sampling=_gap.is_plain(sampling),
            lagging=bool(value(args, "train.async_enable")),
        )
    )
