"""Completions with no tokens, from a `rollout_func` or an inference engine."""

from typing import Any

from rlguard.adapters.trl._targets import group_trainers
from rlguard.patch.call import Call
from rlguard.patch.guard import ATTEMPT, HookBody, guard, instance
from rlguard.rules.rewards import empty_response


def _prompt(call: Call, row: int) -> dict[str, Any]:
    return {"step": call.instance.state.global_step + 1, "prompt": call["prompts"][row], "text": ""}


@guard(
    *group_trainers("_generate", since="0.26"),
    rules=[empty_response.RULE],
    local_names=["completion_ids"],
    fast_path=lambda *_: True,
    run_of=instance,
    source=_prompt,
)
def generate(call: Call) -> HookBody:
    yield ATTEMPT
    if isinstance(call.error, IndexError) and call.crashed_in_own_code():
        completions = call.crash_locals().get("completion_ids", ())
        source = "rollout_func" if getattr(call.instance, "rollout_func", None) else "the generation backend"
        rows = [row for row, ids in enumerate(completions) if not len(ids)]
        yield empty_response.check(rows, len(completions), fatal=True, source=source)
