"""Checks what generation returns: empty completions, and the results of transformers' `generate_batch`."""

import contextlib
import logging
import os
import traceback
from collections.abc import Iterator
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.transformers import _origin
from rlguard.adapters.trl._targets import group_trainers
from rlguard.patch.guard import ATTEMPT, NOT_OURS, RUN, Call, HookBody, Target, guard, instance
from rlguard.rules.rewards import empty_response, generation_failed, generation_order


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


@guard(
    Target("transformers.generation.continuous_batching:ContinuousMixin.generate_batch", "4.56", framework="trl"),
    rules=[generation_failed.RULE, generation_order.RULE],
    reads=["inputs"],
    run_of=_callers.nearest_self,
)
def generate_batch(call: Call) -> HookBody:
    frame = _callers.nearest(call)
    trainer = _callers.nearest_self(call)
    if frame is None or not (frame.f_globals.get("__name__", "").startswith("trl.") or _origin.is_trl(trainer)):
        yield NOT_OURS
        return
    with _logged_errors(call.function.__globals__.get("logger")) as logged:
        yield RUN
    results = call.result
    if not isinstance(results, dict):  # [] for no prompts, as on an idle rank
        return
    errors = [str(result.error) for result in results.values() if getattr(result, "error", None)]
    new_name = "use_transformers_continuous_batching"
    yield generation_failed.check(
        max(len(call["inputs"]), len(results)),
        len(results) - len(errors),
        logged + errors,
        caller=_callers.describe(frame),
        setting=new_name if hasattr(trainer, new_name) else "use_transformers_paged",
    )
    yield generation_order.check(list(results), lambda ids: call.with_result({each: results[each] for each in ids}))


@contextlib.contextmanager
def _logged_errors(logger: Any) -> Iterator[list[str]]:
    errors: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[2]:
            _, error, trace = record.exc_info
            origin = traceback.extract_tb(trace)[-1]
            place = f"{os.path.basename(origin.filename)}:{origin.lineno}"
            errors.append(f"the worker raised {type(error).__name__} at {place}: {error}")
        return True

    # A filter, because a handler would change where the logger's own output goes.
    logger = logger or logging.getLogger("ContinuousBatchingLogger")
    logger.addFilter(note)
    try:
        yield errors
    finally:
        logger.removeFilter(note)
