"""Transformers' `generate_batch`, when a TRL trainer calls it."""

import contextlib
import inspect
import logging
import os
import traceback
from collections.abc import Iterator
from typing import Any

from rlguard.guards import _callers
from rlguard.rules import generation_failed, generation_order
from rlguard.runtime.call import Call
from rlguard.runtime.guard import RUN, Steps, Target, guard


@guard(
    Target("transformers.generation.continuous_batching:ContinuousMixin.generate_batch", "0.23", framework="trl"),
    rules=[generation_failed.RULE, generation_order.RULE],
    reads=["inputs"],
)
def generate_batch(call: Call) -> Steps:
    frame = _callers.nearest(call)
    if frame is None:
        return
    trainer = frame.f_locals.get("self")
    if not frame.f_globals.get("__name__", "").startswith("trl.") and not _callers.derives_from(trainer, "trl"):
        return
    with _logged_errors(inspect.unwrap(call.original).__globals__.get("logger")) as logged:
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
    yield generation_order.check(list(results), lambda ids: call.returns({each: results[each] for each in ids}))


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
