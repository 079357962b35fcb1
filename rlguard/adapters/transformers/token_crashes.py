"""Explains a Trainer's crash on an id that the model's embedding lacks."""

from rlguard.adapters.transformers import _batches, _embeddings, _tools, _trainer
from rlguard.adapters.transformers._embeddings import LateIds
from rlguard.patch.guard import ATTEMPT, RUN, Call, HookBody, guard, instance
from rlguard.rules.tokens import unknown_token


@guard(_trainer.TRAIN, _trainer.EVALUATE, rules=[unknown_token.RULE], run_of=instance)
def running(call: Call) -> HookBody:
    trainer = call.instance
    # accelerate loads one batch ahead.
    late = call.notes["late"] = LateIds(trainer.args.gradient_accumulation_steps + 1)
    yield ATTEMPT
    names = _batches.RESIZE | dict(_tools.of(trainer).names)
    yield late.explain(call, trainer.model, _trainer.processor_of(trainer), names)


@running.also(_embeddings.loader("transformers"), inner=True, fast_path=lambda _, outer: outer.notes["late"].see)
def batch_is_loaded(call: Call) -> HookBody:
    yield RUN
    if call.outer:
        call.outer.notes["late"].see(call.result)
