"""Puts this rank on the roll of guarded ranks as soon as the job has a store."""

from rlguard.patch.guard import RUN, Call, HookBody, guard


@guard("torch.distributed.distributed_c10d:init_process_group")
def process_group(call: Call) -> HookBody:
    yield RUN
    call.run.channel.join()
