"""Completions with no tokens, from a `rollout_func` or an inference engine."""

from rlguard.frameworks.trl._targets import stable
from rlguard.rules import empty_response
from rlguard.runtime.call import Call
from rlguard.runtime.guard import ATTEMPT, Steps, guard, instance


@guard(
    *(stable(name, "_generate", since="0.26") for name in ("GRPO", "RLOO")),
    rules=[empty_response.RULE],
    local_names=["completion_ids"],
    only_if_it_raises=lambda *_: True,
    run_of=instance,
)
def generate(call: Call) -> Steps:
    yield ATTEMPT
    if isinstance(call.error, IndexError) and call.crashed_in_own_code():
        completions = call.crash_locals().get("completion_ids", ())
        source = "rollout_func" if getattr(call.instance, "rollout_func", None) else "the generation backend"
        rows = [row for row, ids in enumerate(completions) if not len(ids)]
        yield empty_response.check(rows, len(completions), fatal=True, source=source)
