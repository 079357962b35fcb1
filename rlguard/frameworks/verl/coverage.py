"""Says so when one of verl's supervised trainers starts, as none has a guard."""

from rlguard.frameworks import _callers
from rlguard.runtime.call import Call
from rlguard.runtime.guard import Steps, Unwatched, guard


@guard("verl.utils.tracking:Tracking.__init__", run_of=_callers.nearest_self)
def training_begins(call: Call) -> Steps:
    """They are defined in the script that is run, which no import hook sees. Each starts by making a logger."""
    cls = type(_callers.nearest_self(call))
    if any(each.__name__.endswith("SFTTrainer") for each in cls.__mro__):
        yield Unwatched(cls, "rlguard has no guards for verl's supervised training")
