from rlguard.rules.base import Fault, Rule

RULE = Rule(
    "empty-batch",
    "raise",
    "batches",
    summary="A batch has no rows",
    problem="A function that pads, collates, joins or measures a batch is handed no rows.",
    harm="The run dies in numpy with 'zero-size array', or carries an empty batch to a later crash. "
    "Neither error says where the rows went.",
    response="Stops, and names the caller. It never makes up an empty tensor, because there is nothing to train on.",
    advice="Look at the step before the caller: a filter, a sampler or a generation call that returned nothing.",
    reports=("https://github.com/huggingface/trl/issues/4035",),
)


def found(caller: str) -> Fault:
    return Fault(
        RULE,
        what="the batch has 0 rows",
        where=f"called from {caller}",
        cause="the step that built it produced no rows, or filtered them all out",
        fix="check that step's filters and batch size, and the log above for an error that it swallowed",
        details={"caller": caller},
    )
