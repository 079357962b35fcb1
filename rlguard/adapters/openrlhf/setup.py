"""Gives the Setup of OpenRLHF's RL loop before the policy loads, and that of a reward model as it loads."""

import dataclasses
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.openrlhf import _layout, _loop
from rlguard.adapters.openrlhf._flags import flag, value
from rlguard.adapters.openrlhf._layout import Layout
from rlguard.adapters.torch import _models
from rlguard.adapters.transformers import _heads
from rlguard.events import Division, Setup
from rlguard.patch.guard import RUN, Call, HookBody, guard, instance
from rlguard.rules.data import batch_stride
from rlguard.rules.lifecycle import zero_steps


def _own_loop(call: Call) -> str:
    frame = _callers.nearest(call)
    return "" if frame and frame.f_globals.get("__name__", "").startswith("openrlhf.") else "training loop"


@guard(
    _loop.MAKE_LOADER,
    rules=[zero_steps.RULE, batch_stride.RULE],
    emits=[Setup],
    reads=["replay_buffer", "batch_size", "shuffle"],
    run_of=instance,
    users_code=_own_loop,
)
def prompt_loader(call: Call) -> HookBody:
    if not call["shuffle"] or not _loop.is_prompt_set(call):
        return
    yield RUN
    args, dataset = call.instance.args, call["replay_buffer"]
    layout, prompts = Layout(args), len(call.result) * call["batch_size"]
    if not prompts:
        return
    batches, rest = divmod(prompts, layout.prompts)
    uses_rest = _layout.trains_on_last_batch(args)
    last_rows = 0 if uses_rest is False else rest * layout.samples
    if not batches and not last_rows:
        yield zero_steps.check_rows(prompts, layout.prompts, flag("rollout.batch_size"))
        return
    starved = not any(layout.rows_trained(layout.rows, model) for model in layout.trained)
    if starved:
        size, setting = (layout.batch, "batch_size") if layout.dynamic else (layout.micro_batch, "micro_batch_size")
        settings = (
            f"{flag('rollout.batch_size')} times {flag('rollout.n_samples_per_prompt')}",
            flag(f"train.{setting}"),
        )
        yield zero_steps.below_micro_batch(layout.rows, size, 1 if layout.dynamic else layout.ranks["actor"], settings)
    call.emit(
        Setup(
            tokenizer=getattr(dataset, "tokenizer", None),
            optimizer={"lr": value(args, "actor.adam.lr")},
            dataset_size=len(dataset),
            rows=call.run_of(dataset).census.count(len(dataset)),
            samples_per_row=layout.samples,
            batch_size=layout.batch,
            micro_batch_size=None if layout.dynamic else layout.micro_batch,
            data_parallel_size=layout.ranks["actor"],
            steps=None if starved else _most_steps(layout, args, batches, last_rows),
            sizes=_sizes(layout),
            divisions=() if starved else _divisions(layout),
            names={"batch_size": flag("train.batch_size")},
            users_code=_own_loop(call),
        )
    )
    # A filter makes the size of the last batch a matter of chance.
    if uses_rest and not value(args, "algo.dynamic_filtering_enable") and (jam := layout.first_jam(last_rows)):
        fix = f"set {flag('data.max_samples')} to {prompts - rest}, or add" if batches else "add"
        fix += f" {layout.prompts - rest} to the {prompts} prompts"
        yield batch_stride.uneven_ranks(
            "an episode's last batch", last_rows, jam.shares, jam.harm, layout.dealing(), fix
        )


def _most_steps(layout: Layout, args: Any, batches: int, last_rows: int) -> int | None:
    """Gradients carry over from one rollout batch to the next."""
    passes: int = value(args, "train.num_episodes") * value(args, "train.max_epochs")
    rows = max(
        batches * layout.rows_trained(layout.rows, model) + layout.rows_trained(last_rows, model)
        for model in layout.trained
    )
    return rows * passes // layout.batch if passes else None


def _ranks(model: str) -> str:
    return f"the {model}'s data-parallel size"


def _sizes(layout: Layout) -> dict[str, int]:
    return {_ranks(model): ranks for model, ranks in layout.ranks.items()} | {
        flag("rollout.batch_size"): layout.prompts,
        flag("rollout.n_samples_per_prompt"): layout.samples,
        flag("rollout.micro_batch_size"): layout.rollout_micro_batch,
        flag("train.batch_size"): layout.batch,
        flag("train.micro_batch_size"): layout.micro_batch,
    }


def _divisions(layout: Layout) -> list[Division]:
    prompts, batch = flag("rollout.batch_size"), flag("train.batch_size")
    rollout_micro, micro = flag("rollout.micro_batch_size"), flag("train.micro_batch_size")
    rows = (prompts, flag("rollout.n_samples_per_prompt"))
    if layout.dynamic:
        return [Division(rows, (batch,), _dropped(layout, "actor"), adjustable=(prompts, batch))]
    divisions = []
    for model, ranks in layout.ranks.items():
        jam = layout.jam(layout.rows, model)
        if jam or ranks > 1:
            divisions.append(
                Division(rows, (_ranks(model), rollout_micro), jam.harm if jam else "", True, (prompts, rollout_micro))
            )
        if model in layout.trained:
            # A batch that is too small for one round is `zero-steps`, when the ranks start.
            refused = "DeepSpeed fails an assertion" if layout.batch >= layout.micro_batch * ranks else ""
            divisions.append(Division((batch,), (_ranks(model), micro), refused, True, (batch, micro)))
            said = jam or (model == "critic" and ranks == layout.ranks["actor"])
            divisions.append(
                Division(rows, (_ranks(model), micro), "" if said else _dropped(layout, model), False, (prompts, micro))
            )
    return divisions


def _dropped(layout: Layout, model: str) -> str:
    lost = layout.rows - layout.rows_trained(layout.rows, model)
    return f"{lost} of the {layout.rows} rows of every rollout batch are dropped" if lost else ""


@guard(
    "openrlhf.models.model:get_llm_for_sequence_regression",
    emits=[Setup],
    reads=["model_type", "init_value_head"],
)
def reward_model(call: Call) -> HookBody:
    if call["model_type"] != "reward":
        return
    yield RUN
    model, fresh = call.result, bool(call["init_value_head"])
    if not (head := _heads.describe(call, model, in_training=fresh, just_loaded=True)):
        return
    stock = any((each.f_globals.get("__package__") or "").startswith("openrlhf") for each in call.callers())
    # A script of the user's may go on to train or to load a head that the checkpoint lacks.
    new = fresh or (head.new and (stock or bool(head.unused)))
    names = {"head_name": flag("ds.value_head_prefix"), "train_head": f"drop {flag('ds.lora.rank')}"}
    heads = [dataclasses.replace(head, new=new)]
    call.emit(
        Setup(reward_models=[model], reward_heads=heads, has_adapter=lambda: _models.has_adapter(model), names=names)
    )


@reward_model.also(*_heads.loaders("openrlhf"), reads=["model"], inner=True)
def model_is_loaded(call: Call) -> HookBody:
    yield RUN
    _heads.note_loading(call)
