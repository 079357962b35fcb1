from collections.abc import Iterator

from rlguard.events import Resume, Setup
from rlguard.rules.base import Fault, Rule, counted
from rlguard.rules.repairs import Plan, Repair

RULE = Rule("zero-steps", "raise", "steps", "The run would take no optimizer step", lossless=True)


@RULE.on(Setup, needs=["steps"])
def check(setup: Setup) -> Iterator[Fault]:
    if setup.steps == 0 and setup.dataset_size and setup.batch_size:
        needed = -(-setup.batch_size // setup.samples_per_row)
        setting = setup.names.get("batch_size", "the batch size")
        yield check_rows(setup.dataset_size, needed, setting) or took_none(
            f"the complete micro-batches of the whole run hold fewer than {setup.batch_size} samples",
            f"lower {setting}, or add data",
        )


@RULE.on(Resume, needs=["resumed_step", "last_step"])
def check_resume(resume: Resume) -> Iterator[Fault]:
    if resume.last_step is not None and resume.resumed_step >= resume.last_step and not resume.was_finished:
        afresh, more = (resume.names.get(key, "") for key in ("start_from_weights", "more_steps"))
        yield Fault(
            RULE,
            what=f"the run resumes after step {resume.resumed_step}, and has no step left",
            cause=f"with the present data and settings, training ends at step {resume.last_step}",
            fix=f"to train on from its weights, {afresh}; or raise {more}",
            on_every_rank=True,
            variant="past the end",
        )


def check_rows(rows: int, needed: int, setting: str, history: str = "") -> Fault | None:
    if rows >= needed:
        return None
    return Fault(
        RULE,
        what=f"the training set has {counted(rows, 'row')}, and one step needs {needed}",
        cause="an incomplete batch is never trained on" + (f"; {history}" if history else ""),
        fix=f"lower {setting}, or add data",
        details={"available": rows, "needed": needed},
    )


def below_micro_batch(batch: int, micro_batch: int, ranks: int, settings: tuple[str, str]) -> Fault:
    return Fault(
        RULE,
        what=f"a batch of {batch} holds no complete round of micro-batches",
        cause=f"{settings[1]}={micro_batch} on {counted(ranks, 'data-parallel rank')} takes {micro_batch * ranks} rows",
        fix=f"raise {settings[0]} to a multiple of {micro_batch * ranks}, or lower {settings[1]}",
    )


def resumed_past_the_end(step: int, last_step: int, dropped: int, *, certain: bool = True) -> Fault:
    """The stop is not `certain` if the checkpoint may be the last one of a run that dropped the same rows."""
    return Fault(
        RULE,
        what=f"the run resumes after step {step}, and has no step left",
        cause=f"rlguard dropped {counted(dropped, 'identical pair')}, so training ends at step {last_step}",
        fix="if the run began without that, resume with RLGUARD_RULES=identical-pair=warn; or train for more epochs",
        default="raise" if certain else "warn",
        variant="resumed",
    )


def used_up_loader(step: int, steps_per_epoch: int, start_afresh: Plan) -> Fault:
    return Fault(
        RULE,
        what=f"the run resumes after step {step}, and its next epoch would take 0 of its {steps_per_epoch} steps",
        cause="the checkpoint was saved on an epoch's last step, and restores a loader that has no batch left",
        fix="none needed; or save checkpoints in the middle of an epoch",
        default="fix",
        repair=Repair(start_afresh, "started the next epoch at its first batch"),
        variant="used up",
    )


def took_none(cause: str, fix: str) -> Fault:
    return Fault(RULE, what="training comes to 0 optimizer steps", cause=cause, fix=fix)
