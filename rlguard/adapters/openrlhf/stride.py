"""A rollout batch that would jam the ranks, where its size could not be known at the start."""

from rlguard.adapters.openrlhf import _loop
from rlguard.adapters.openrlhf._flags import flag
from rlguard.adapters.openrlhf._layout import Layout
from rlguard.patch.call import Call
from rlguard.patch.guard import HookBody, guard, instance
from rlguard.rules.data import batch_stride


@guard(
    _loop.MAKE_BATCH,
    rules=[batch_stride.RULE],
    reads=["rollout_samples"],
    run_of=instance,
    users_code=_loop.own_maker,
)
def incomplete_batch(call: Call) -> HookBody:
    layout = Layout(call.instance.strategy.args)
    rows = sum(len(sample.sequences) for sample in call["rollout_samples"])
    if rows != layout.rows and (jam := layout.first_jam(rows)):
        cause = f"the episode ends on an incomplete batch; {layout.dealing()}"
        fix = f"pass {flag('train.dynamic_batch_enable')} with ZeRO-3, or make a group divide evenly: "
        unit = layout.ranks[jam.model] * layout.rollout_micro_batch
        fix += f"{flag('rollout.n_samples_per_prompt')} a multiple of {unit}"
        yield batch_stride.uneven_ranks("a batch", rows, jam.shares, jam.harm, cause, fix)
