"""`max_loss`: the share of a training set that all rules together may find to be lost."""

from rlguard.core import policy, settings
from rlguard.events import RowCount
from rlguard.rules import catalogue
from rlguard.rules.base import Fault


def enforce(rows: RowCount, active: settings.Settings, scene: policy.Scene) -> None:
    """Once for each run, at the first event that has its rows."""
    if active.max_loss is None or "max_loss" in scene.run.said:
        return
    scene.run.said.add("max_loss")
    if rows.given is None:
        scene.host.notice("max_loss is not applied, as the training set is a stream, whose rows cannot be counted")
        return
    lost = sum(rows.lost.values())
    if lost <= settings.share(active.max_loss) * rows.given:
        return
    by_rule = sorted(rows.lost.items(), key=lambda each: -each[1])
    fault = Fault(
        catalogue.RULES[by_rule[0][0]],
        what=f"{lost} of {rows.given} training rows are lost, which is more than max_loss={active.max_loss}",
        cause=", ".join(f"{count} under {rule}" for rule, count in by_rule) + "; they are dropped, or teach nothing",
        fix=f"mend the causes that those findings give, or raise max_loss to {-(-100 * lost // rows.given)}%",
        details={"lost": dict(by_rule), "max_loss": active.max_loss},
        on_every_rank=True,
        variant="max_loss",
    )
    policy.judge(fault, scene, "warn" if active.mode == "warn" else "raise")
