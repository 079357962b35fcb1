"""Repairs the batches on which dynamic sampling crashes, and finds a run that it never fills."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rlguard.adapters.skyrl._layout import asserts_whole_batches, both, module
from rlguard.patch.guard import ATTEMPT, RUN, Call, HookBody, guard, instance
from rlguard.rules.base import Fault
from rlguard.rules.lifecycle import zero_steps
from rlguard.rules.repairs import Edits
from rlguard.rules.rewards import groups, resampling


@guard(
    *both("utils.trainer_utils:handle_filter_sampling"),
    rules=[resampling.RULE],
    reads=["generator_output", "uids", "sampling_config", "collected_state"],
    local_names=["kept_uids"],
)
def filtering(call: Call) -> HookBody:
    yield ATTEMPT
    if call.error is None:
        output, uids, keep_sampling, _ = call.result
        if not keep_sampling and asserts_whole_batches(call):
            yield _check_ids(call, output, uids, _consecutive_groups(call, output, uids))
    elif call["uids"] and call.crash_locals().get("kept_uids") == []:  # SkyRL's own verdict on the ties
        go_on = (call["generator_output"], call["uids"], True, call["collected_state"])
        yield resampling.all_tied(len(set(call["uids"])), lambda: call.with_result(go_on))


@guard(
    *both("utils.trainer_utils:handle_replace_sampling"), rules=[resampling.RULE], reads=["generator_output", "uids"]
)
def replacing(call: Call) -> HookBody:
    """SkyRL overwrites a tied group row by row, though in a step-wise run the two groups may differ in size."""
    given = call["uids"]
    yield RUN
    output, uids, keep_sampling = call.result
    if not keep_sampling and asserts_whole_batches(call) and not _merging_restores(call, output, given):
        by_uid = {given[rows[0]]: rows for rows in groups.by_id(given)}
        # Even where SkyRL works in place, it leaves the rows that it copies from as they were.
        chosen = [by_uid[uids[rows[0]]] for rows in by_uid.values()]
        yield _check_ids(call, call["generator_output"], given, chosen)


@guard(*both("trainer:RayPPOTrainer.train"), rules=[zero_steps.RULE], run_of=instance)
def never_filled(call: Call) -> HookBody:
    """A resumed run may rightly have nothing left to do, or too little."""
    yield RUN
    if call.notes.get("filled") is False and call.instance.global_step <= 1:
        yield zero_steps.took_none(
            cause="dynamic sampling never found enough groups with differing rewards to fill a batch",
            fix="lower trainer.train_batch_size, check the rewards, or unset trainer.algorithm.dynamic_sampling.type",
        )


@never_filled.also(*both("trainer:RayPPOTrainer.handle_dynamic_sampling"), inner=True)
def count_batches(call: Call) -> HookBody:
    yield RUN
    if call.outer:
        call.outer.notes["filled"] = call.outer.notes.get("filled", False) or not call.result[2]


def _merging_restores(call: Call, output: Any, uids: Sequence[str]) -> bool:
    """Merging takes the uids from the trajectory ids, which older releases do not overwrite."""
    if [each.instance_id for each in output.get("trajectory_ids") or ()] != list(uids):
        return False
    configs = (getattr(frame.f_locals.get("self"), "cfg", None) for frame in call.callers())
    return next((bool(cfg.generator.merge_stepwise_output) for cfg in configs if cfg is not None), False)


def _consecutive_groups(call: Call, output: Any, uids: Sequence[str]) -> list[list[int]]:
    """Return the rows of each group, or nothing unless they fall into whole groups of one prompt each."""
    last_steps = output.get("is_last_step") or [True] * len(uids)
    samples = call["sampling_config"]["n_samples_per_prompt"]
    ends = [row + 1 for row, last in enumerate(last_steps) if last][samples - 1 :: samples]
    found = [list(range(start, end)) for start, end in zip([0, *ends], ends, strict=False)]
    whole = ends[-1:] == [len(uids)] and all(len({uids[row] for row in rows}) == 1 for rows in found)
    return found if whole else []


def _check_ids(call: Call, output: Any, uids: Sequence[str], chosen: list[list[int]]) -> Fault | None:
    """Find groups that share an id. `chosen` has the rows of `output` for each group of the batch."""

    def rename(unique: list[str]) -> Edits:
        utils = module(call, "generators.utils")
        select = getattr(utils, "slice_generator_output", None) or utils._slice_generator_output
        batch = select(output, [row for rows in chosen for row in rows])
        names = [name for name, rows in zip(unique, chosen, strict=True) for _ in rows]
        if batch.get("trajectory_ids"):  # merging the steps takes the uids from these
            pairs = zip(batch["trajectory_ids"], names, strict=True)
            batch["trajectory_ids"] = [dataclasses.replace(each, instance_id=name) for each, name in pairs]
        return call.with_result((batch, names, *call.result[2:]))

    return resampling.check_ids([uids[rows[0]] for rows in chosen], rename)
