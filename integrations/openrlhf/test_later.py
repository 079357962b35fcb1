"""A run whose rewards fall later on, and the curves that the record keeps of a run."""

import pytest

from integrations import proof, spoiling, unstable
from integrations.openrlhf.ppo_ray.command import RUNS_HERE, WITH_EXECUTORS, every_row, in_one_process, rows
from integrations.openrlhf.rig import VERSION
from integrations.proof import prove, untouched
from integrations.team import new_folder

pytestmark = RUNS_HERE


def test_rotation_spares_the_checkpoint_from_before_a_collapse():
    def action():
        flags = {"ckpt__save_steps": 6, "ckpt__max_num": 2, "ckpt__path": (folder := new_folder())}
        in_one_process(every_row("falls all", size=18 * 4), **flags)()
        return set(spoiling.kept_in(folder / "_actor"))

    can_spare = VERSION >= (0, 9, 10)
    shown = prove(
        action, "collapse", "fix" if can_spare else "warn", "began at step 8", "_actor/global_step6, the last"
    )
    assert shown.bare == {"global_step12", "global_step18"}
    assert shown.result - shown.bare == ({"global_step6"} if can_spare else set())


@WITH_EXECUTORS
@pytest.mark.long_tail
def test_a_format_that_wins_over_the_accuracy():
    action = in_one_process(every_row("hacked all", size=23 * 4))
    shown = prove(action, "reward-conflict", "warn", "'accuracy' has fallen from 0.75 to 0", "'format' has risen")
    assert [shown.bare.steps[step]["accuracy"] for step in (1, 23)] == [0.75, 0]
    # Both scores are scripted, and at first the same for every response.
    healthy = untouched(in_one_process(every_row("improves all", size=23 * 4)), allow=["dead-reward"])
    assert [healthy.steps[step]["format"] for step in (1, 23)] == [0.25, 1]


def test_the_curves_are_what_the_trainer_logs():
    logged = proof.guarded(in_one_process(rows(size=12)), log_dir=(logs := new_folder())).result.steps
    curves = proof.curves_in(logs)
    keys = {"reward": "reward", "length": "response_length"}
    for name, key in (keys | ({"reward/accuracy": "accuracy"} if "accuracy" in logged[1] else {})).items():
        assert curves[name] == pytest.approx({step: logged[step][key] for step in (1, 2, 3)}, rel=1e-2, abs=1e-6), name
    assert all(list(curves[name]) == [1, 2, 3] for name in ("loss", "gradient norm", "learning rate", "step time"))


@pytest.mark.parametrize(("mode", "skipped"), [("fix", [2]), ("warn", [])])
def test_a_bad_step_is_marked_as_skipped_only_if_it_was(mode, skipped):
    action = unstable.during(in_one_process(rows(), ds__zero_stage=3), 5)
    run = proof.guarded(action, mode, log_dir=(logs := new_folder()))
    assert run.result.is_finite == bool(skipped)
    assert list(proof.curves_in(logs).get("skipped", ())) == skipped
