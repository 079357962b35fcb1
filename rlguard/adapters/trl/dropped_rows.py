"""TRL's length filters."""

import functools
from typing import Any

from rlguard.adapters.datasets import _filters, _sources, _tables
from rlguard.adapters.trl import _origin, _splits
from rlguard.adapters.trl._splits import TRAIN
from rlguard.adapters.trl._targets import moved, stable
from rlguard.patch.call import Call
from rlguard.patch.guard import ATTEMPT, HookBody, guard, instance
from rlguard.rules.base import Fault
from rlguard.rules.data import dropped_rows, empty_dataset

RULES = [dropped_rows.RULE, empty_dataset.RULE]


def _users_data(call: Call) -> str:
    return _origin.users_code(call.instance, "_prepare_dataset") or _splits.own_loader(call)


@guard(
    *(stable(name, "_prepare_dataset") for name in ("DPO", "SFT")),
    stable("Reward", "_prepare_dataset", since="0.26"),
    stable("KTO", "_prepare_dataset", since="1.10"),
    rules=RULES,
    reads=["dataset", "args", "dataset_name"],
    run_of=instance,
    users_code=_users_data,
)
def prepare_dataset(call: Call) -> HookBody:
    trainer, source = call.instance, call["dataset"]
    memory = call.memory(trainer)
    first, memory["has prepared one"] = not memory, True
    # A dict of eval sets may have a key "train"; __init__ prepares the training set first.
    training = call["dataset_name"] == "train" and (first or hasattr(trainer, "train_dataset"))
    label = TRAIN if training else _splits.eval_label(call["dataset_name"])
    reason = _reason(call, call["args"])
    on_stream_drop = functools.partial(call.judge_later(), dropped_rows.in_stream(reason, label))
    with _splits.watching_filters(trainer, on_stream_drop) as filters:
        yield ATTEMPT
    yield _judge(call, source, label, filters[-1] if filters else _filters.Filtered(source), reason)


@guard(
    stable("Reward", "__init__"),
    *moved("cpo", "CPO", "__init__"),
    *moved("orpo", "ORPO", "__init__"),
    rules=RULES,
    reads=["args", "train_dataset", "eval_dataset"],
    run_of=instance,
    users_code=_users_data,
)
def prepare_in_init(call: Call) -> HookBody:
    if hasattr(call.instance, "_prepare_dataset"):
        return
    with _splits.watching_filters(call.instance) as filters:
        yield ATTEMPT
    sources = {TRAIN: call["train_dataset"], _splits.eval_label("eval"): call["eval_dataset"]}
    seen = dict(zip(sources, filters, strict=False))
    for label, source in sources.items():
        yield _judge(call, source, label, seen.get(label) or _filters.Filtered(source), _reason(call, call["args"]))


@guard(
    *(stable(name, "__init__") for name in ("SFT", "DPO", "GRPO")),
    stable("KTO", "__init__", since="1.10"),
    stable("RLOO", "__init__", since="0.22"),
    rules=[empty_dataset.RULE],
    reads=["train_dataset"],
    run_of=instance,
)
def first_row(call: Call) -> HookBody:
    """Several constructors look at the first row before they prepare anything."""
    yield ATTEMPT
    source = call["train_dataset"]
    if isinstance(call.error, (StopIteration, IndexError)) and _tables.is_table(source) and not len(source):
        yield _given_empty(TRAIN, fatal=True)


def _given_empty(label: str, fatal: bool) -> Fault:
    return empty_dataset.found(label, cause="it was empty when given", fix="check how it is loaded", fatal=fatal)


def _reason(call: Call, args: Any) -> dropped_rows.Reason:
    target = call.target.attribute
    if target.startswith("SFT"):
        cause = f"no label is left to train on within max_length={args.max_length}"
        return dropped_rows.Reason(cause, "raise max_length")
    part = "one side of the pair" if target.startswith("Reward") else "the prompt"
    return dropped_rows.too_long(part, "max_length", getattr(args, "max_length", None))


def _judge(
    call: Call, source: Any, label: str, filtered: _filters.Filtered, reason: dropped_rows.Reason
) -> Fault | None:
    if not _tables.is_table(source):
        return None
    fatal = label == TRAIN or call.error is not None
    if not len(source):
        return _given_empty(label, fatal)
    if filtered.after is None:
        return None
    size = len(filtered.before)
    where = label if size == len(source) else f"{label}, numbered after unpairing"
    fault = empty_dataset.check_filter({reason: filtered.dropped}, size, fatal=fatal, where=where)
    return fault if where == label else _sources.shown(fault, _sources.table(filtered.before))
