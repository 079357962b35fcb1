"""Enforces `max_loss`, the share of a training set that all rules together may find to be lost."""

from rlguard.core import policy, settings
from rlguard.events import RowCount
from rlguard.output import log
from rlguard.rules import catalogue
from rlguard.rules.base import Fault


def enforce(rows: RowCount, active: settings.Settings, scene: policy.Scene) -> None:
    """Judge the run's rows, at the first event that has them."""
    if active.max_loss is None or not scene.run.once.is_new("max_loss"):
        return
    if rows.given is None or not rows.counted:
        stream = "the training set is a stream, whose rows cannot be counted"
        reason = stream if rows.counted else "rlguard has not seen how the training set was prepared"
        log.notice(f"max_loss is not applied, as {reason}", scene.run.channel)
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
