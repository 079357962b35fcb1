"""Whether the model learns."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch

from integrations import proof
from integrations.proof import needs, prove, untouched
from integrations.skyrl import rig
from integrations.skyrl.workers import Worker, training

WITH_DISPATCH = needs(rig.VERSION >= (0, 2), "update loop that the stand-in for the workers fits")
WITH_STRATEGY = needs(not rig.LEGACY, "FSDP strategy that can be imported")
RULE = "non-finite-step"


@WITH_DISPATCH
def test_a_healthy_run():
    assert untouched(training(6))
    assert "0 of 2 steps skipped; weights moved (the policy, last checked after 2" in proof.summary(training(6))


@WITH_DISPATCH
def test_each_skipped_mini_batch_is_counted():
    action = training(6, settings={"policy_mini_batch_size": 1}, bad=[3, 4, 6])
    shown = prove(action, RULE, "warn", "step 2", "the trainer has skipped")
    assert shown.finding.count == 3 and shown.messages == [RULE]


@WITH_DISPATCH
def test_the_curves_of_the_updates(tmp_path):
    proof.guarded(training(6, bad=[2], logs=True), log_dir=tmp_path)
    curves = proof.curves_in(tmp_path)
    assert curves["loss"] == dict.fromkeys([1, 2, 3], 0.25) and curves["entropy"] == dict.fromkeys([1, 2, 3], 1.5)
    assert list(curves["gradient norm"]) == [1, 3] and list(curves["skipped"]) == [2]


@WITH_DISPATCH
def test_five_in_a_row_stop_the_run():
    prove(training(14, bad=range(2, 9)), RULE, "raise", "5 steps in a row", "step 6")


def steps(count, folder=None, **options):
    def action():
        worker = Worker(rig.config().trainer, **options)
        for _ in range(count):
            worker.backward()
            worker.step()
        if folder:
            worker.save(folder)
        return worker.model.state_dict()

    return action


@WITH_STRATEGY
def test_without_clipping_a_ruined_model_is_not_saved(tmp_path):
    error = proof.guarded(steps(3, tmp_path, bad=[3], clips=False)).result.error
    assert error.rule == RULE and "a save is due" in str(error) and not list(tmp_path.iterdir())
    saved = steps(3, tmp_path, bad=[3], clips=False)()
    assert list(tmp_path.glob("model*.pt")) and saved["model.norm.weight"].isnan().all()


@WITH_STRATEGY
def test_weights_that_do_not_move_or_hardly():
    prove(steps(11, rate=0.0), "frozen-weights", "warn", "the policy", "learning rate is 0")
    prove(steps(6, rate=1e-6, dtype=torch.bfloat16), "lost-update", "warn", "bfloat16")
    untouched(steps(11, rate=1e-6))


def scrambling():
    return lambda _: setattr(rig.build.engine, "log_prob", -9.0)


@WITH_DISPATCH
@pytest.mark.parametrize("settings", [{}, {"algorithm__policy_loss_type": "regular"}], ids=["default loss", "regular"])
def test_a_scrambled_engine_is_named_at_step_2(settings):
    action = training(22, settings=settings, edit=scrambling, score=lambda *_: 0.0)
    shown = prove(action, "policy-mismatch", "warn", "step 2", "differ by 8")
    assert shown.messages == ["policy-mismatch"] and "no-signal" in [each.rule for each in shown.findings]


def test_rewards_that_vary_while_the_generator_masks_every_token():
    def edit(output):
        output["loss_masks"] = [[0] * len(row) for row in output["loss_masks"]]

    prove(rig.training(rows=20, edit=edit), "no-signal", "warn", "masked", "loss_masks")


@WITH_DISPATCH
def test_a_sound_critic_does_not_end_the_policys_streak():
    def action():
        settings = rig.config(critic__model__path="toy", algorithm__advantage_estimator="gae")
        trainer = rig.build(settings, rows=14)
        del trainer.train_critic_and_policy
        answer = SimpleNamespace(metrics={}) if hasattr(rig.TRAINER, "loss_fn_outputs_to_tensor") else {}
        trainer.dispatch.forward_backward_from_staged = lambda *_, **__: copy.deepcopy(answer)
        trainer.dispatch.optim_step = lambda model: math.nan if model == "policy" else 1.0
        rig.finish(trainer)
        return trainer.global_step

    prove(action, RULE, "raise", "the policy's gradient is not finite in 5 steps in a row")
