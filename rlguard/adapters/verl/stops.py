"""V1's rollout worker swallows every error, so a GuardError is raised again in the trainer's process.

This guard has no rule of its own, so that it works whichever rules are on.
"""

from rlguard.adapters.verl import _queue, _trainer
from rlguard.core import failures
from rlguard.core.errors import GuardError
from rlguard.patch.guard import ATTEMPT, RUN, Call, HookBody, Target, guard

_TOPIC = "stop"


@guard(_queue.RUN_SAMPLE, sees_stops=True)
def in_worker(call: Call) -> HookBody:
    yield ATTEMPT
    stop = call.error and failures.origin(call.error)
    if isinstance(stop, GuardError) and _trainer.uses_queue(call.instance.config):
        call.run.channel.send(_TOPIC, str(stop))


@in_worker.also(
    Target(f"{_queue.BUFFER}._sync_metadata_from_transfer_queue", "0.9"), "verl.utils.tracking:Tracking.log"
)
def in_trainer(call: Call) -> HookBody:
    """The first comes before the step is trained. The second serves any trainer and sampler, at the step's end."""
    yield RUN
    if stops := call.run.channel.collect(_TOPIC):
        raise GuardError(stops[0])


@in_worker.also("verl.utils.tracking:Tracking.__init__")
def training_begins(call: Call) -> None:
    """A sweep may run several trainers in one job."""
    call.run.channel.collect(_TOPIC)
