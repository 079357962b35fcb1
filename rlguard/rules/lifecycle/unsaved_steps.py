from collections.abc import Iterator

from rlguard.events import SavePlan
from rlguard.rules.base import Fault, Rule, counted

RULE = Rule("unsaved-steps", "warn", "checkpoints", "The run's last steps will be in no checkpoint")


@RULE.on(SavePlan, needs=["last_step", "planned_steps"])
def check(plan: SavePlan) -> Iterator[Fault]:
    last, every = plan.last_step, plan.save_every
    saved = max(last - last % every if every else 0, plan.resumed_step)
    if saved < last < plan.planned_steps:
        total, epochs = plan.names["total_steps"], plan.names["epochs"]
        kept = f"the last checkpoint will be that of step {saved}" if saved else "nothing will be saved"
        yield Fault(
            RULE,
            what=f"the run's last {counted(last - saved, 'step')} will be in no checkpoint; {kept}",
            cause=f"the epochs end at step {last}, and the final save would come at step {plan.planned_steps}",
            fix=f"set {total}={last}, or raise {epochs}",
            details={"last_step": last, "last_saved": saved},
            on_every_rank=True,
        )
