"""Which batches become Tokens."""

from rlguard.runtime.call import Call

COUNT = 4


def include(call: Call) -> bool:
    """Counts this call as one batch of its instance."""
    memory = call.memory(call.instance)
    memory["batches"] = seen = memory.get("batches", 0) + 1
    return bool(seen <= COUNT)
