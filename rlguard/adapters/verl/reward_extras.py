"""Fills the gaps where a reward function's keys differ from row to row, and keeps them out of validation."""

import inspect
import math
import statistics
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.verl import _columns, _filled_keys
from rlguard.adapters.verl._names import REWARD_FUNCTION
from rlguard.patch.guard import RUN, Call, HookBody, Target, guard, instance
from rlguard.rules.data import ragged_column
from rlguard.rules.repairs import Edits, remove_item, set_item

_INFO = "reward_extra_info"
_BATCH_MANAGER = "BatchRewardManager"


@guard(
    "verl.workers.reward_manager.naive:NaiveRewardManager.__call__",
    "verl.workers.reward_manager.dapo:DAPORewardManager.__call__",
    f"verl.workers.reward_manager.batch:{_BATCH_MANAGER}.__call__",
    rules=[ragged_column.RULE],
    reads=["data", "return_dict"],
    local_names=[_INFO],
    run_of=instance,
    users_code=lambda call: "" if _callers.has_last_word(call) else "reward manager",
)
def reward_manager(call: Call) -> HookBody:
    """The managers append each key's values to a list, which ends up too short to say whose they are."""
    size = len(call["data"])
    call.notes["sizes before each row"] = {}
    yield RUN
    extras = (call.result.get(_INFO) or {}) if call["return_dict"] else {}
    filled = {}
    for key, values in extras.items():
        if 0 < len(values) < size and len(owners := _owners(call, key, len(values))) == len(values):
            known = dict(zip(owners, values, strict=True))
            filled[key] = [known.get(row, ragged_column.filler(values[0])) for row in range(size)]
    edits = [set_item(extras, key, values) for key, values in filled.items()]
    if filled and (yield ragged_column.sparse(list(filled), REWARD_FUNCTION, lambda: edits)):
        _filled_keys.note(call, filled)


@reward_manager.also("verl.protocol:DataProto.__getitem__", reads=["item"], inner=True)
def before_each_row(call: Call) -> None:
    frame = _callers.nearest(call)
    if call.outer and frame and frame.f_code is call.outer.function.__code__:
        sizes = {key: len(values) for key, values in frame.f_locals.get(_INFO, {}).items()}
        call.outer.notes["sizes before each row"].setdefault(repr(call["item"]), sizes)


@reward_manager.also(f"verl.workers.reward_manager.batch:{_BATCH_MANAGER}.verify", inner=True)
def all_scores(call: Call) -> HookBody:
    yield RUN
    if call.outer and _callers.has_last_word(call):
        call.outer.notes["scores"] = call.result


def _owners(call: Call, key: str, total: int) -> list[int]:
    """Return the rows that gave a value for the key. Empty if that is not known."""
    if call.target.class_name == _BATCH_MANAGER:
        scores = call.notes.get("scores", ())
        return [row for row, score in enumerate(scores) if isinstance(score, dict) and key in score]
    counts = [sizes.get(key, 0) for sizes in call.notes["sizes before each row"].values()] + [total]
    rows = range(len(call["data"]))
    return [row for row in rows if counts[row + 1] > counts[row]] if len(counts) == len(rows) + 1 else []


@guard(
    Target("verl.experimental.agent_loop.agent_loop:AgentLoopWorker._postprocess", "0.7.1"),
    rules=[ragged_column.RULE],
    reads=["inputs"],
)
def agent_loop_batch(call: Call) -> HookBody:
    """The worker takes the keys from its first row, and stacks each key's values."""
    infos = _infos(call)
    examples = {key: value for info in reversed(infos) for key, value in info.items()}
    keys = list(dict.fromkeys(key for info in infos for key in info))
    if sparse := [key for key in keys if any(key not in info for info in infos)]:
        filled = [{key: info.get(key, ragged_column.filler(examples[key])) for key in keys} for info in infos]
        if (
            yield ragged_column.sparse(
                sparse, REWARD_FUNCTION, lambda: call.with_arguments(inputs=_given(call, filled))
            )
        ):
            _filled_keys.note(call, sparse)
        infos = _infos(call)
    columns: Any = {key: [info.get(key) for info in infos] for key in keys}
    refused = _columns.unstackable(columns, dtype=None)

    def stack_the_rest() -> Edits:
        batch = call.rerun(inputs=_given(call, [info | dict.fromkeys(refused) for info in infos]))
        cells = {_INFO: infos} | {key: columns[key] for key in refused}
        batch.non_tensor_batch.update({key: _columns.of_cells(each) for key, each in cells.items()})
        return call.with_result(batch)

    if refused:
        yield ragged_column.clashing(refused, stack_the_rest)


def _infos(call: Call) -> list[dict[str, Any]]:
    return [output.extra_fields.get(_INFO) or {} for output in call["inputs"]]


def _given(call: Call, infos: list[dict[str, Any]]) -> list[Any]:
    return [
        output.model_copy(update={"extra_fields": {**output.extra_fields, _INFO: info}})
        for output, info in zip(call["inputs"], infos, strict=True)
    ]


@guard(
    "verl.trainer.ppo.metric_utils:process_validation_metrics",
    rules=[ragged_column.RULE],
    reads=["data_sources", "infos_dict"],
)
def metrics(call: Call) -> HookBody:
    yield RUN
    with_gaps = [key for key, values in call["infos_dict"].items() if any(map(_is_gap, values))]
    # Any other NaN is the reward function's own.
    if keys := with_gaps and sorted(_filled_keys.of_the_job(call).intersection(with_gaps)):
        yield ragged_column.gaps_in_validation(
            keys, lambda: [edit for key in keys for edit in _without_gaps(call, key)]
        )


def _is_gap(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _without_gaps(call: Call, key: str) -> Edits:
    """verl names a mean after the responses to each prompt. It keeps that name, however many of them have the key."""
    sources, values = call["data_sources"], call["infos_dict"][key]
    rows = [row for row, value in enumerate(values) if value is not None and not _is_gap(value)]
    prompts = list(inspect.signature(call.function).parameters)[1]  # its name differs between releases
    columns = {name: [each[row] for row in rows] for name, each in call["infos_dict"].items() if name in (key, "pred")}
    rest = call.rerun(
        **{name: [call[name][row] for row in rows] for name in ("data_sources", prompts)}, infos_dict=columns
    )
    edits = []
    for source in {sources[row] for row, value in enumerate(values) if _is_gap(value)}:
        if not (known := [values[row] for row in rows if sources[row] == source]):
            edits.append(remove_item(call.result[source], key))
            continue
        means = {name: statistics.fmean(known) for name in call.result[source][key] if name.startswith("mean@")}
        others = {name: each for name, each in rest[source][key].items() if not name.startswith("mean@")}
        edits.append(set_item(call.result[source], key, means | others))
    return edits
