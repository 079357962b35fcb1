"""Finds the runs that would take no step."""

from collections.abc import Sized
from typing import Any

from rlguard.adapters.openrlhf import _offline
from rlguard.adapters.openrlhf._flags import flag, value
from rlguard.events import Dataset, Reason
from rlguard.patch.guard import RUN, Call, HookBody, Target, guard, instance
from rlguard.rules.base import Fault
from rlguard.rules.lifecycle import zero_steps

_STRATEGY = "openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy"


@guard(
    *_offline.FIT,
    rules=[zero_steps.RULE],
    emits=[Dataset],
    reads=["args", "consumed_samples", "num_update_steps_per_epoch"],
    run_of=instance,
)
def fit(call: Call) -> HookBody:
    trainer = call.instance
    loader = getattr(trainer, "train_dataloader", None)
    # SFT carries an unfinished step over into the next epoch.
    starved = isinstance(loader, Sized) and len(loader) * trainer.epochs < trainer.strategy.accumulated_gradient
    if call["num_update_steps_per_epoch"] == 0 or (starved and trainer.epochs):
        batch_size = value(call["args"], "train.batch_size")
        yield _too_few(call, getattr(loader, "dataset", None), batch_size, flag("train.batch_size"))
    elif call["consumed_samples"] and call["num_update_steps_per_epoch"]:
        yield _resumed_past_the_end(call, getattr(loader, "dataset", None))


@guard(
    f"{_STRATEGY}.setup_dataloader",
    rules=[zero_steps.RULE],
    emits=[Dataset],
    reads=["replay_buffer", "batch_size", "shuffle"],
)
def training_loader(call: Call) -> HookBody:
    """Only training sets are shuffled. This is earlier than `fit`, and also serves PPO's prompts."""
    dataset = call["replay_buffer"]
    if not call["shuffle"] or not hasattr(dataset, "__len__"):
        return
    if not len(dataset):
        yield _too_few(call, dataset, 1, "")
        return
    yield RUN
    if not len(call.result) and type(dataset).__name__ == "PromptDataset":
        yield _too_few(call, dataset, call["batch_size"], "--rollout_batch_size or --vllm_generate_batch_size")


@guard(f"{_STRATEGY}.setup_distributed", rules=[zero_steps.RULE])
def gradient_accumulation(call: Call) -> HookBody:
    yield RUN
    strategy = call.instance
    trains = value(strategy.args, "train.batch_size") is not None
    if trains and strategy.accumulated_gradient == 0 and not getattr(strategy, "use_dynamic_batch", False):
        ranks = strategy.world_size // strategy.ring_attn_size // getattr(strategy, "ds_tensor_parallel_size", 1)
        settings = flag("train.batch_size"), flag("train.micro_batch_size")
        yield zero_steps.below_micro_batch(strategy.train_batch_size, strategy.micro_train_batch_size, ranks, settings)


@guard(
    Target("openrlhf.trainer.ray.ppo_actor:PolicyModelActor.save_model", "0.8.11", remote=True),
    rules=[zero_steps.RULE],
    run_of=instance,
)
def untrained_policy(call: Call) -> HookBody:
    """Only the end shows how much a filter has kept. The engine's count is the same on every rank."""
    engine, args = call.instance.actor.model, call.instance.strategy.args
    meant_to_train = value(args, "train.num_episodes") and value(args, "critic.freezing_steps") < 0
    if engine.global_steps == 0 and meant_to_train and value(args, "algo.dynamic_filtering_enable"):
        window = flag("algo.dynamic_filtering_range")
        low, high = value(args, "algo.dynamic_filtering_range")
        yield zero_steps.took_none(
            f"{flag('algo.dynamic_filtering_enable')} kept too few groups for one batch of "
            f"{value(args, 'train.batch_size')}; it keeps those whose mean score is between {low:g} and {high:g}",
            f"check the scores against {window}, or lower {flag('train.batch_size')}",
        )


def _resumed_past_the_end(call: Call, dataset: Any) -> Fault | None:
    dropped = call.run_of(dataset).census.removed["rlguard"]
    if not dropped:
        return None
    epochs, batch_size = call.instance.epochs, value(call["args"], "train.batch_size")
    step, last_step = call["consumed_samples"] // batch_size, call["num_update_steps_per_epoch"] * epochs
    if not last_step <= step < (len(dataset) + dropped) // batch_size * epochs:
        return None
    return zero_steps.resumed_past_the_end(step, last_step, dropped, certain=step > last_step)


def _too_few(call: Call, dataset: Any, needed: int, setting: str) -> Fault | None:
    lost = call.run_of(dataset).census.removed
    texts = {"framework": "OpenRLHF dropped {} rows", "rlguard": "rlguard dropped {} identical pairs"}
    history = " and ".join(text.format(lost[who]) for who, text in texts.items() if lost[who])
    if dataset is not None and not len(dataset):
        fix = f"raise {flag('data.max_len')}, or see the findings above" if history else "check the data path"
        reason = Reason(history or "it was given empty, or emptied", fix)
        call.emit(Dataset(label="training set", length=0, why_empty=reason))
        return None
    few = dataset is not None and zero_steps.check_rows(len(dataset), needed, setting, history)
    return few or zero_steps.took_none(
        "the data does not fill one batch on every rank", f"lower {setting}, or add data"
    )
