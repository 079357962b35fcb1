"""Keeps the NaN with which rlguard has filled a reward key out of that key's validation metrics."""

import inspect
import math
import statistics
from typing import Any

from rlguard.adapters.verl import _filled_keys
from rlguard.patch.call import Call
from rlguard.patch.guard import RUN, HookBody, guard
from rlguard.rules.data import ragged_column
from rlguard.rules.repairs import Edits, remove_item, set_item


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
