"""A part of a run counts as watched only if a check has run on it. Any other is named, with the reason."""

import math
import sys
from unittest import mock

import pytest
import transformers
import trl

from integrations import proof, team
from integrations.trl import plain, rig, without_constructor
from integrations.trl.rig import PROMPTS, pair
from rlguard.patch import wrappers

GENERATE = "_generate_and_score_completions"


def report_of(action):
    """The run must have the bits that it has unguarded, and no finding."""
    result, logs = team.run(action, plugins=None)
    if isinstance(result, proof.Crash):
        raise result.error
    assert proof.bits(result) == proof.bits(action())
    report = team.report_of(logs)
    assert not report["rules"] and not report["failed_guards"], report
    return report


def unwatched(report):
    """Return the reason for each trainer's short name and part."""
    return {
        (each["trainer"].rpartition(".")[2], part): each["reason"]
        for each in report["unwatched"]
        for part in each["parts"]
    }


def test_a_stage_of_trls_does_not_vouch_for_a_plain_trainer():
    report = report_of(lambda: [rig.training("DPO", [pair()] * 4)(), plain.training(plain.rows()[:4])()])
    assert report["verdict"] == "partly-guarded"
    assert unwatched(report) == {("Trainer", "datasets"): "rlguard has not seen how its rows were prepared"}


def test_a_deleted_constructor():
    report = report_of(without_constructor.training)
    assert (report["verdict"], list(report["watched"])) == ("partly-guarded", ["batches", "steps"])
    assert "DPOTrainer.__init__ has been deleted" in unwatched(report)["Fork", "datasets"]


def test_equal_pairs_behind_a_deleted_constructor_are_not_clean():
    _, logs = team.run(lambda: without_constructor.training(rejected=" left"), plugins=None)
    assert team.report_of(logs)["verdict"] != "clean"


def test_rows_in_trls_format_are_really_checked_without_its_constructor():
    run = proof.guarded(lambda: without_constructor.training(rejected=" left", own_format=False), "warn")
    assert "identical-pair" in run.rules


@proof.needs(rig.VERSION >= (0, 29), "batch that holds both sides under one key")
def test_pairs_that_no_dataset_has_shown_are_compared_in_each_batch():
    shown = proof.prove(lambda: rig.finish(without_constructor.built_unseen(" left")), "identical-pair", "warn")
    assert shown.finding.count == 4 and "remove these duplicates" in shown.finding.message


@pytest.mark.processes
def test_check_does_not_count_rows_that_it_has_not_seen():
    done = proof.python("-m", "rlguard", "check", "--", sys.executable, "-m", without_constructor.__name__)
    assert done.returncode == 0, done.stderr
    assert "not counted" in done.stdout and "0 lost" not in done.stdout, done.stdout


def bare(cls, name):
    return wrappers.of(getattr(cls, name))[-1]


def test_batches_from_a_replaced_method_are_really_checked():
    """Unsloth replaces this one."""

    def action(rows):
        original = bare(transformers.Trainer, "get_batch_samples")
        with mock.patch.object(transformers.Trainer, "get_batch_samples", lambda *args: original(*args)):
            return rig.training("SFT", rows)()

    assert report_of(lambda: action([rig.row_for("SFT")] * 4))["verdict"] == "clean"
    assert proof.guarded(lambda: action([{"input_ids": [1, 1, 5, 2]}] * 4)).rules == ["doubled-bos"]


def test_a_guarded_method_that_is_replaced():
    def action():
        original = bare(trl.GRPOTrainer, GENERATE)
        with mock.patch.object(trl.GRPOTrainer, GENERATE, lambda *args: original(*args)):
            return rig.training("GRPO", PROMPTS, given={"reward_funcs": rig.alternating})()

    report = report_of(action)
    assert (report["verdict"], list(report["watched"])) == ("partly-guarded", ["datasets", "steps"])
    assert f"GRPOTrainer.{GENERATE} has been replaced" in unwatched(report)["GRPOTrainer", "rewards"]


def test_a_subclass_that_calls_the_guarded_method_is_clean():
    class Counting(trl.SFTTrainer):
        def get_batch_samples(self, *args):
            return super().get_batch_samples(*args)

    assert report_of(rig.training("SFT", [rig.row_for("SFT")] * 4, cls=Counting))["verdict"] == "clean"


def with_scoring_from_a_mixin(rewards, own_code):
    """ms-swift's mixin has code of its own for both methods. Another may just hand on to TRL's."""

    def action():
        class Scoring:
            def _generate_and_score_completions(self, inputs):
                if own_code:
                    return bare(trl.GRPOTrainer, GENERATE)(self, inputs)
                return super()._generate_and_score_completions(inputs)

            def _calculate_rewards(self, *args):
                if own_code:
                    return bare(trl.GRPOTrainer, "_calculate_rewards")(self, *args)
                return super()._calculate_rewards(*args)

        class Mixed(Scoring, trl.GRPOTrainer):
            pass

        return rig.training("GRPO", PROMPTS, given={"reward_funcs": rewards}, cls=Mixed)()

    return action


def test_scoring_from_a_mixin():
    report = report_of(with_scoring_from_a_mixin(rig.alternating, own_code=True))
    assert report["verdict"] == "partly-guarded" and "rewards" not in report["watched"]
    assert "from Scoring" in unwatched(report)["Mixed", "rewards"]


def test_a_mixin_that_hands_on_to_trl_is_really_checked():
    report = report_of(with_scoring_from_a_mixin(rig.alternating, own_code=False))
    assert report["verdict"] == "clean" and "rewards" in report["watched"]
    spoiled = with_scoring_from_a_mixin(rig.returning([math.inf, 0.0]), own_code=False)
    assert "non-finite-reward" in proof.guarded(spoiled).rules
