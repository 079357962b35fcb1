from rlguard.rules.base import Fault, Rule
from rlguard.rules.repairs import Plan, Repair

RULE = Rule(
    "lost-gradient",
    "warn",
    "steps",
    summary="Only the last micro-batch of a step is learned from",
    problem="DeepSpeed replaces the gradient of the earlier micro-batches instead of adding to it. That happens with "
    "OpenRLHF's dynamic batching on ZeRO-1 and ZeRO-2, and with any accumulation on ZeRO-2 in DeepSpeed 0.17.6.",
    harm="Most of each batch is generated, scored and thrown away. The loss and every other logged number but the "
    "gradient norm look normal.",
    response="Warns when it sees the engine let go of a gradient that no step has used. With "
    "RLGUARD_RULES=lost-gradient=fix it adds that gradient back, so the step equals that of the unsplit batch. That is "
    "not the default, because it changes every step of a run whose learning rate was tuned without it.",
    advice="Set lost-gradient=fix, or use ZeRO-3.",
)


def found(stage: int, cause: str, other_fix: str, add_back: Plan | None) -> Fault:
    return Fault(
        RULE,
        what="a micro-batch's gradient was replaced by the next one's, so a step learns only from its last",
        where=f"ZeRO-{stage}",
        cause=cause,
        on_every_rank=True,
        fix=f"set RLGUARD_RULES=lost-gradient=fix, or {other_fix}" if add_back else other_fix,
        repair=Repair(add_back, "added the earlier gradient back") if add_back else None,
    )
