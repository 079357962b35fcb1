"""Says so when one of TRL's trainers starts and rlguard is not attached to it."""

from rlguard.adapters import _callers
from rlguard.adapters.transformers import _origin, _tools, _trainer
from rlguard.adapters.trl._targets import in_transformers
from rlguard.patch import copies
from rlguard.patch.guard import Call, guard

_OWN_LOOP = {"xpo", "nash-md"}
"""They derive from Online DPO, and call none of its guarded methods."""


@guard(in_transformers("trainer_callback:CallbackHandler.on_train_begin"), run_of=_callers.nearest_self)
def training_begins(call: Call) -> None:
    """Every loop calls this, also one that replaces Trainer.train."""
    trainer = _callers.nearest_self(call)
    if not _origin.is_trl(trainer):
        return
    cls = type(trainer)
    kinds = set(_origin.kinds(cls))
    older_rloo = "rloo" in kinds and not hasattr(cls, "_calculate_rewards")
    for gap, parts in copies.gaps_in(cls).items():
        call.run.coverage.cannot_watch(cls, f"it is a copy of one of TRL's trainers, and {gap}", *parts)
    if "sft" in kinds and _tools.of(trainer).keeps_the_meaning:
        call.run.census.can_count = False
        reason = f"{_tools.of(trainer).name} cuts the rows as it tokenises them, so only the first batches show a cut"
        call.run.coverage.cannot_watch(cls, reason, "datasets", is_usual=True)
    if _tools.of(trainer).prepares_rows and not _trainer.learns_from_rewards(trainer):
        return  # the layer has named the datasets
    if kinds.isdisjoint(_origin.GUARDED) or kinds & _OWN_LOOP or older_rloo:
        reason = "rlguard has no guards for this trainer's own data preparation or rewards"
        call.run.coverage.cannot_watch(cls, reason, "rewards" if _trainer.learns_from_rewards(trainer) else "datasets")
