"""Keeps the datasets as they were given, for the evidence. The trainer holds only what it has made of them."""

from rlguard.frameworks import _sources, _vocabulary
from rlguard.frameworks.trl import _splits
from rlguard.frameworks.trl._targets import constructors
from rlguard.runtime.call import Call
from rlguard.runtime.guard import Steps, guard


@guard(*constructors(), reads=["train_dataset", "eval_dataset", "processing_class"])
def given(call: Call) -> Steps:
    if call.wants_evidence:
        tokenizer = _vocabulary.tokenizer_in(call["processing_class"])
        splits = _splits.labelled(call["train_dataset"], call["eval_dataset"])
        call.keep_sources(call.instance, {each.label: _sources.table(each.dataset, tokenizer) for each in splits})
    yield None
