"""Keeps the datasets as they were given, for the evidence. The trainer holds only what it has made of them."""

from rlguard.adapters.datasets import _sources
from rlguard.adapters.transformers import _vocabulary
from rlguard.adapters.trl import _splits
from rlguard.adapters.trl._targets import constructors
from rlguard.patch.call import Call
from rlguard.patch.guard import guard


@guard(*constructors(), reads=["train_dataset", "eval_dataset", "processing_class"])
def given(call: Call) -> None:
    if call.wants_evidence:
        tokenizer = _vocabulary.tokenizer_in(call["processing_class"])
        splits = _splits.labelled(call["train_dataset"], call["eval_dataset"])
        call.run_of(call.instance).sources.update(
            {each.label: _sources.table(each.dataset, tokenizer) for each in splits}
        )
