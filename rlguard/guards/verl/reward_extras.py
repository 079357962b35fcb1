"""Reward functions that return a dict, with keys that differ from row to row."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlguard.guards import _spies
from rlguard.guards.verl import _columns
from rlguard.guards.verl._names import REWARD_FUNCTION
from rlguard.rules import ragged_column
from rlguard.runtime.call import Call
from rlguard.runtime.guard import RUN, Steps, Target, guard

_INFO = "reward_extra_info"


@guard(
    "verl.workers.reward_manager.naive:NaiveRewardManager.__call__",
    "verl.workers.reward_manager.dapo:DAPORewardManager.__call__",
    "verl.workers.reward_manager.batch:BatchRewardManager.__call__",
    rules=[ragged_column.RULE],
    reads=["data", "return_dict"],
)
def reward_manager(call: Call) -> Steps:
    """The managers append each key's values to a list, which ends up too short to say whose they are."""
    manager, size = call.instance, len(call["data"])
    if not call["return_dict"] or size < 2:
        return
    scores: list[Any] = []

    def note(returned: Any) -> None:
        scores.extend(returned if isinstance(returned, (list, tuple)) else [returned])

    with _spies.swapped(manager, "compute_score", _spies.spy(manager.compute_score, note)):
        yield RUN
    extras = call.result.get(_INFO) or {}
    filled = {}
    for key, values in extras.items():
        owners = [row for row, score in enumerate(scores) if isinstance(score, dict) and key in score]
        if len(owners) != len(values) and key == "acc":  # the DAPO manager files a plain score under that key
            owners = [row for row, score in enumerate(scores) if not isinstance(score, dict) or key in score]
        if len(scores) == size and 0 < len(values) == len(owners) < size:
            known = dict(zip(owners, values, strict=True))
            filled[key] = [known.get(row, ragged_column.filler(values[0])) for row in range(size)]
    if filled:
        yield ragged_column.sparse(list(filled), REWARD_FUNCTION, lambda: extras.update(filled))


@guard(
    Target("verl.experimental.agent_loop.agent_loop:AgentLoopWorker._postprocess", "0.7.1"),
    rules=[ragged_column.RULE],
    reads=["inputs"],
)
def agent_loop_batch(call: Call) -> Steps:
    """The worker takes the keys from its first row, and stacks each key's values."""
    outputs = call["inputs"]
    originals = [output.extra_fields.get(_INFO) for output in outputs]
    infos = [info or {} for info in originals]
    examples = {key: value for info in reversed(infos) for key, value in info.items()}
    keys = list(dict.fromkeys(key for info in infos for key in info))

    def give(new: Sequence[Mapping[str, Any]]) -> None:
        infos[:] = new
        call["inputs"] = [
            output.model_copy(update={"extra_fields": {**output.extra_fields, _INFO: info}})
            for output, info in zip(outputs, new, strict=True)
        ]

    if sparse := [key for key in keys if any(key not in info for info in infos)]:
        filled = [{key: info.get(key, ragged_column.filler(examples[key])) for key in keys} for info in infos]
        yield ragged_column.sparse(sparse, REWARD_FUNCTION, lambda: give(filled))
    columns: Any = {key: [info.get(key) for info in infos] for key in keys}
    refused = _columns.unstackable(columns, dtype=None)
    set_aside = False
    if refused:
        set_aside = yield ragged_column.clashing(
            refused, lambda: give([info | dict.fromkeys(refused) for info in infos])
        )
    yield RUN
    if call["inputs"] is not outputs:
        call.result.non_tensor_batch[_INFO] = _columns.of_cells(originals)
    if set_aside:
        call.result.non_tensor_batch.update({key: _columns.of_cells(columns[key]) for key in refused})
