"""Compares what TRL has made of a row with the row itself, while its table still holds both."""

from rlguard.adapters.datasets import _tables
from rlguard.adapters.transformers import _origin, _templates, _vocabulary
from rlguard.adapters.trl import _answers, _splits
from rlguard.adapters.trl._targets import MAP, stable
from rlguard.events import Dataset
from rlguard.patch.guard import RUN, Call, HookBody, guard, instance


@guard(
    *(stable(name, "_prepare_dataset") for name in ("DPO", "SFT")),
    stable("KTO", "_prepare_dataset", since="1.10"),
    emits=[Dataset],
    reads=["dataset", "processing_class", "args", "dataset_name"],
    run_of=instance,
)
def answers(call: Call) -> HookBody:
    yield RUN
    tokenizer = _vocabulary.tokenizer_in(call["processing_class"])
    if "sample" in call.notes and tokenizer is not None:
        size, rows = call.notes["sample"]
        label = _splits.TRAIN if call["dataset_name"] == "train" else _splits.eval_label(call["dataset_name"])
        event = Dataset(
            label=label,
            numbering=_splits.UNPAIRED if size > (_origin.rows_in(call["dataset"]) or size) else "",
            length=size,
            answers=lambda: _answers.compared(tokenizer, call["args"], rows),
            users_code=lambda: _origin.users_code(call.instance, "_prepare_dataset"),
        )
        call.emit(event)


@answers.also(MAP, reads=["function"], inner=True)
def tokenising(call: Call) -> HookBody:
    if call.outer and _origin.is_helper(call.outer.instance, call["function"], "tokenize"):
        yield RUN
        table, numbers = call.result, _templates.sample(len(call.result))
        rows = _tables.rows_of(table, numbers, _answers.COLUMNS)
        call.outer.notes["sample"] = len(table), dict(zip(numbers, rows, strict=True))
