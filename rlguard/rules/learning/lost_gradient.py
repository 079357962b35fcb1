from rlguard.rules.base import Fault, Rule
from rlguard.rules.repairs import Plan, Repair

RULE = Rule("lost-gradient", "warn", "steps", "Only the last micro-batch of a step is learned from")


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
