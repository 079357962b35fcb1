"""Describes the datasets as TRL was given them, and the rows that its length filters drop."""

from typing import Any

from rlguard.adapters.datasets import _filters, _sources, _tables
from rlguard.adapters.transformers import _origin, _tools, _vocabulary
from rlguard.adapters.trl import _splits
from rlguard.adapters.trl._splits import TRAIN
from rlguard.adapters.trl._targets import constructors, moved, stable
from rlguard.events import Dataset, Reason
from rlguard.patch.guard import ATTEMPT, Call, HookBody, guard, instance


@guard(
    *(stable(name, "_prepare_dataset") for name in ("DPO", "SFT")),
    stable("Reward", "_prepare_dataset", since="0.26"),
    stable("KTO", "_prepare_dataset", since="1.10"),
    emits=[Dataset],
    reads=["dataset", "args", "dataset_name"],
    run_of=instance,
)
def prepare_dataset(call: Call) -> HookBody:
    trainer, source = call.instance, call["dataset"]
    memory = call.memory(trainer)
    first, memory["has prepared one"] = not memory, True
    # A dict of eval sets may have a key "train"; __init__ prepares the training set first.
    training = call["dataset_name"] == "train" and (first or hasattr(trainer, "train_dataset"))
    label = TRAIN if training else _splits.eval_label(call["dataset_name"])
    reason = _reason(call, call["args"])
    on_stream_drop = call.emit_later(label=label, dropped={reason: [0]})
    with _splits.watching_filters(trainer, on_stream_drop) as filters:
        yield ATTEMPT
    _announce(call, source, label, filters[-1] if filters else _filters.Filtered(source), reason)


@guard(
    stable("Reward", "__init__"),
    *moved("cpo", "CPO", "__init__"),
    *moved("orpo", "ORPO", "__init__"),
    emits=[Dataset],
    reads=["args", "train_dataset", "eval_dataset"],
    run_of=instance,
)
def prepare_in_init(call: Call) -> HookBody:
    if hasattr(call.instance, "_prepare_dataset"):
        return
    with _splits.watching_filters(call.instance) as filters:
        yield ATTEMPT
    sources = {TRAIN: call["train_dataset"], _splits.eval_label("eval"): call["eval_dataset"]}
    seen = dict(zip(sources, filters, strict=False))
    for label, source in sources.items():
        _announce(call, source, label, seen.get(label) or _filters.Filtered(source), _reason(call, call["args"]))


@guard(
    *(stable(name, "__init__") for name in ("SFT", "DPO", "GRPO")),
    stable("KTO", "__init__", since="1.10"),
    stable("RLOO", "__init__", since="0.22"),
    emits=[Dataset],
    reads=["train_dataset"],
    run_of=instance,
)
def first_row(call: Call) -> HookBody:
    """Several constructors look at the first row before they prepare anything."""
    yield ATTEMPT
    source = call["train_dataset"]
    if isinstance(call.error, (StopIteration, IndexError)) and _tables.is_table(source) and not len(source):
        call.emit(Dataset(label=TRAIN, length=0, why_empty=_splits.GIVEN_EMPTY))


def _reason(call: Call, args: Any) -> Reason:
    target, setting = call.target.attribute, _tools.length_setting(call.instance)
    if target.startswith("SFT"):
        cause = f"no label is left to train on within {setting}={args.max_length}"
        return Reason(cause, f"raise {setting}")
    part = "one side of the pair" if target.startswith("Reward") else "the prompt"
    return _filters.too_long(part, setting, getattr(args, "max_length", None))


def _announce(call: Call, source: Any, label: str, filtered: _filters.Filtered, reason: Reason) -> None:
    if not _tables.is_table(source):
        return
    fields: dict[str, Any] = {"label": label, "length": len(filtered.before) or len(source)}
    fields["is_needed"] = label == TRAIN or call.error is not None
    if call.error is None:
        fields["users_code"] = lambda: _origin.users_code(call.instance, "_prepare_dataset") or _splits.own_loader(call)
    if fields["length"] != len(source):
        fields.update(numbering=_splits.UNPAIRED, evidence=lambda: _sources.table(filtered.before))
    dropped: Any = {} if filtered.after is None else lambda: {reason: filtered.dropped}
    call.emit(Dataset(**fields, dropped=dropped, why_empty=_splits.GIVEN_EMPTY))


@guard(*constructors(), reads=["train_dataset", "eval_dataset", "processing_class"])
def given(call: Call) -> None:
    if call.wants_evidence:
        tokenizer = _vocabulary.tokenizer_in(call["processing_class"])
        splits = _splits.labelled(call["train_dataset"], call["eval_dataset"])
        call.run_of(call.instance).sources.update(
            {each.label: _sources.table(each.dataset, tokenizer) for each in splits}
        )
