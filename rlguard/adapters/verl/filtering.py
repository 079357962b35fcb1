"""Watches `algorithm.filter_groups` under V1, which samples until a batch is full, however long that takes."""

from collections import Counter

from rlguard.adapters.verl import _queue, _trainer
from rlguard.patch.guard import Call, HookBody, Target, guard, instance
from rlguard.rules.base import listing, quoted
from rlguard.rules.rewards import no_signal


@guard(
    Target(f"{_queue.BUFFER}._evict_terminal_groups", "0.9"),
    rules=[no_signal.RULE],
    reads=["partition_id", "eviction_reasons"],
    run_of=instance,
)
def each_poll(call: Call) -> HookBody:
    buffer, (_, tied, _, values) = call.instance, call["eviction_reasons"]
    if call["partition_id"] == "val" or buffer.filter_groups_metric is None:
        return
    memory, kept = call.memory(buffer), buffer.finished_keys[call["partition_id"]] - tied
    if not memory or kept - memory["kept"]:
        memory.update(values=Counter(), warned=False)
    memory["kept"] = kept
    memory["values"].update(values)
    if not tied or (trainer := _trainer.of(call)) is None:
        return
    batch = trainer.config.data.train_batch_size
    discarded = memory["values"].total()
    endless = discarded >= max(no_signal.HOPELESS * batch, 2 * len(trainer.train_dataset))
    if endless or (discarded >= no_signal.PATIENCE * batch and not memory["warned"]):
        memory["warned"] = True
        common = listing([f"{value:g}" for value, _ in memory["values"].most_common()])
        yield no_signal.filter_keeps_nothing(
            discarded,
            "algorithm.filter_groups",
            cause=f"all responses to each prompt got the same {quoted([buffer.filter_groups_metric])}: {common}",
            fix="check the reward function, and the prompts' difficulty",
            endless=endless,
        )
