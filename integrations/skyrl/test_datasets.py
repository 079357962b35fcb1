from types import SimpleNamespace

import pytest

from integrations import proof
from integrations.proof import Crash, prove, untouched
from integrations.skyrl import rig
from integrations.skyrl.rig import training

LATE_EVAL = {"eval_interval": 2, "eval_before_train": False}


def test_long_prompts():
    shown = prove(
        training(rows=6, long={0, 3, 4}), "dropped-rows", "warn", "3 of 6", "rows 0, 3, 4", "max_prompt_length=64"
    )
    assert len(shown.bare) == 1


@pytest.mark.parametrize("options", [{}, rig.fully_async()])
def test_fewer_rows_than_a_batch(options):
    shown = prove(training(**options, rows=1), "zero-steps", "raise", "1 row", "needs 2")
    assert isinstance(shown.bare, Crash) or shown.bare == []


def test_no_rows_left():
    assert isinstance(prove(training(rows=2, long={0, 1}), "empty-dataset", "raise", "training set").bare, Crash)


def test_the_entry_points_own_assertion():
    def action():
        cfg = rig.config()
        cfg.data.train_data = [rig.data_file(3, long={0, 1})]
        experiment = SimpleNamespace(cfg=cfg, tokenizer=proof.tokenizer())
        return rig.module("entrypoints.main_base").BasePPOExp.get_train_dataset(experiment)

    assert prove(action, "zero-steps", "raise", "1 row").bare.is_a(AssertionError)


@pytest.mark.parametrize(("evals", "phrase"), [(None, "data.val_data is not set"), ((2, {0, 1}), "length filter")])
def test_eval_is_on_and_has_no_rows(evals, phrase):
    assert isinstance(prove(training(LATE_EVAL, evals=evals), "empty-dataset", "raise", "eval set", phrase).bare, Crash)
    assert rig.build.engine.rollouts == 0


def test_evals_that_must_pass():
    class OwnEval(rig.TRAINER.RayPPOTrainer):
        async def eval(self, **_):
            return {}

    untouched(training(LATE_EVAL, cls=OwnEval))
    untouched(training(LATE_EVAL | {"eval_batch_size": 2}, evals=(3,)))
