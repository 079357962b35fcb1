import math
from collections.abc import Iterator
from typing import Any

from rlguard.events import Resume
from rlguard.rules.base import Fault, Rule, counted, listing

RULE = Rule("bad-resume", "warn", "checkpoints", "A resumed run does not continue the first")


@RULE.on(Resume)
def check(resume: Resume) -> Iterator[Fault]:
    yield from _weights(resume)
    afresh = resume.names.get("start_from_weights", "")
    if resume.is_not_read:
        what = f"the run starts at step 0, and not from {resume.name}"
        cause = "resume_from_checkpoint is set in the config, which train() does not read"
        yield _found("not read", what, cause, "call trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)")
    asked, used = resume.asked_rate, resume.used_rate
    if asked is not None and used is not None and not math.isclose(asked, used, rel_tol=1e-6):
        use_it = resume.names.get("use_the_new_rate", afresh)
        yield _found(
            "rate",
            f"the run asks for a learning rate of {asked:g}, and goes on with {used:g}",
            f"the optimizer and its schedule were loaded from {resume.name}, and hold its rate",
            f"to train at {asked:g}, {use_it}; to go on as before, ask for {used:g}",
            details={"asked": asked, "used": used},
        )
    if resume.lacks_optimizer:
        yield _found(
            "optimizer",
            f"the optimizer starts afresh after step {resume.resumed_step}",
            f"{resume.name} holds no state for it, so its moments are lost",
            resume.names.get("save_the_optimizer", "resume from a checkpoint that has the optimizer's state"),
        )
    if resume.skipped_rows or resume.repeated_rows:
        counts = {"skipped": resume.skipped_rows, "trained again": resume.repeated_rows}
        about = "about " if resume.is_estimated else ""
        what = " and ".join(f"{about}{counted(rows, 'row')} will be {fate}" for fate, rows in counts.items() if rows)
        fix = f"{resume.why_elsewhere.fix}; or, to go through all the data, {afresh}"
        details = {"skipped": resume.skipped_rows, "repeated": resume.repeated_rows}
        yield _found("data", f"after {resume.name}, {what}", resume.why_elsewhere.cause, fix, details=details)


def _weights(resume: Resume) -> Iterator[Fault]:
    how = resume.names.get("resume_from", "resume from {}")
    other = f"{how.format(resume.newest_whole)}, as that is the newest whole one" if resume.newest_whole else ""
    if torn := resume.torn:
        cause = f"{listing(torn)} {'is' if len(torn) == 1 else 'are'} cut short or missing"
        fix = other or "no checkpoint beside it is whole, so restore one or start again"
        yield _found("torn", f"{resume.name} is torn", cause, fix, default="raise", on_every_rank=False)
    elif resume.was_not_found:
        cause = "the folder holds checkpoints, and no file 'latest' that names one"
        fix = other or "none of them is whole, so move them away to start again"
        yield _found("not found", "nothing was loaded, and the run would start again", cause, fix, default="raise")
    elif lacking := resume.not_loaded:
        unused = f"; the file has {resume.unused_name} instead" if resume.unused_name else ""
        fix = "build the model as the checkpoint's run did, so that the names agree"
        yield _found(
            "weights",
            f"{len(lacking)} of the {counted(resume.trained, 'trained tensor')} did not load from {resume.name}",
            f"it has no values for {listing(lacking)}{unused}",
            f"{fix}; or {other}" if other else fix,
            default="raise",
        )


def _found(variant: str, what: str, cause: str, fix: str, on_every_rank: bool = True, **more: Any) -> Fault:
    return Fault(RULE, what=what, cause=cause, fix=fix, variant=variant, on_every_rank=on_every_rank, **more)
