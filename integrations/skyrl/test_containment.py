"""A bug in any guard or rule costs one warning, and never the run."""

from integrations import containment, proof
from integrations.skyrl import rig, test_checkpoints, test_lifecycle, test_steps, workers
from integrations.skyrl.rig import training

# They need GPU workers, or the entry point's Ray cluster.
OUT_OF_REACH = {"skyrl.setup.supervised_trainer", "skyrl.datasets.entry_point"}
OUT_OF_REACH |= {f"skyrl.phases.{name}" for name in ("micro_batch", "forward_batch", "optimizer_step")}


@proof.together_and_alone
def test_a_bug_in_each_hook(contained_errors_fail_the_test, tmp_path, alone):
    actions = [
        training({"algorithm__dynamic_sampling__type": "filter", "eval_interval": 1}, rows=2, evals=(2,)),
        training(
            {
                "algorithm__dynamic_sampling__type": "replace",
                "algorithm__use_kl_in_reward": True,
                "algorithm__use_kl_loss": False,
            },
            rows=2,
        ),
        training({"generator__batched": True}, rows=2),
        lambda: rig.module("utils.tracking").Tracking("project", "run", "console", rig.config()).log({"loss": 1.0}, 1),
        *[test_steps.steps(1, tmp_path)] * (not rig.LEGACY),
        *[test_lifecycle.saving(tmp_path, crashes_in=0)] * (not rig.LEGACY),
        *([] if rig.LEGACY else [test_checkpoints.resuming(5, max_ckpts_to_keep=1)]),
        *[test_checkpoints.export] * test_checkpoints.EXPORTS,
        *[workers.training(2)] * (rig.VERSION >= (0, 2)),
    ]
    unreached = (
        containment.break_each_hook([rig.PACKAGE], actions, contained_errors_fail_the_test, alone=alone) - OUT_OF_REACH
    )
    unreached -= set() if test_checkpoints.EXPORTS else {"skyrl.checkpoints.export"}
    if rig.LEGACY:  # it cannot save without its workers
        unreached = {name for name in unreached if "checkpoint" not in name and "resumes" not in name}
    assert all("skyrl.steps." in name and rig.VERSION < (0, 2) for name in unreached), unreached


@proof.together_and_alone
def test_a_bug_in_each_check(contained_errors_fail_the_test, alone):
    assert "no-signal" in containment.break_each_check(training(rows=2), contained_errors_fail_the_test, alone=alone)
