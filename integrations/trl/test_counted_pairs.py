"""Identical pairs where something has counted the rows: a checkpoint, max_steps or a scheduler."""

import shutil
from collections import Counter

import pytest
import torch
from transformers import TrainerCallback

from integrations import proof
from integrations.proof import prove
from integrations.trl import rig
from integrations.trl.rig import LONG, ONE_EPOCH, pair, training

RULE = "identical-pair"


def pairs(size, identical):
    return [pair(f"Door {row}?", rejected=" left" if row in identical else " right") for row in range(size)]


MANY, ONE = pairs(16, range(0, 16, 4)), pairs(16, [5])
"""Without the one pair, an epoch has as many steps as with it."""


class StopsAtTheFirstSave(TrainerCallback):
    def on_save(self, args, state, control, **_):
        control.should_training_stop = True


def first_part(rows, folder, name="DPO", **settings):
    saving = {"save_strategy": "steps", "save_steps": 3, "output_dir": str(folder)}
    given = {"callbacks": [StopsAtTheFirstSave()]}
    return training(name, rows, given=given, **ONE_EPOCH | saving | settings)


def rest(rows, folder, name="DPO", change=lambda _: None, checkpoint=True, **settings):
    def action():
        trainer = rig.build(name, rows, output_dir=str(folder), **ONE_EPOCH | settings)
        change(trainer)
        trainer.train(resume_from_checkpoint=checkpoint)
        return len(trainer.train_dataset), rig.weights(trainer)

    return action


def uninterrupted(rows, name="DPO", **settings):
    run = training(name, rows, **ONE_EPOCH | settings)()
    return proof.bits((run.rows, run.weights))


def sound(rows):
    return [row for row in rows if row["chosen"] != row["rejected"]]


def markers(folder):
    return list(folder.glob("_rlguard_dropped_pairs_*"))


@pytest.mark.parametrize(("rows", "cause"), [(MANY, "was made with them"), (ONE, "does not show")], ids=["many", "one"])
def test_a_checkpoint_that_was_made_without_rlguard(tmp_path, rows, cause):
    first_part(rows, tmp_path)()
    run = proof.guarded(rest(rows, tmp_path))
    assert proof.bits(run.result) == uninterrupted(rows)
    assert cause in run.printed[-1] and "put them back" in run.printed[-1] and not markers(tmp_path)


@pytest.mark.parametrize("rows", [MANY, ONE], ids=["many", "one"])
def test_a_checkpoint_that_was_made_without_the_pairs(tmp_path, rows):
    proof.guarded(first_part(rows, tmp_path))
    run = proof.guarded(rest(rows, tmp_path, checkpoint=str(tmp_path / "checkpoint-3")))
    assert proof.bits(run.result) == uninterrupted(sound(rows)) and len(run.printed) == 1
    assert len(markers(tmp_path)) == 1 and not list(tmp_path.glob("checkpoint-3/*rlguard*"))
    watched = proof.guarded(rest(rows, tmp_path), "warn")
    assert watched.result[0] == len(rows) and "the checkpoint was made without" in "".join(watched.printed)


def test_a_checkpoint_of_0_2_0_or_one_that_was_moved_alone(tmp_path):
    for rows, rules in ((MANY, None), (ONE, f"{RULE}=fix")):
        shutil.rmtree(tmp_path)
        proof.guarded(first_part(rows, tmp_path))
        markers(tmp_path)[0].unlink()
        assert proof.bits(proof.guarded(rest(rows, tmp_path), rules=rules).result) == uninterrupted(sound(rows))


def test_a_marker_does_not_hold_for_a_later_checkpoint_of_the_same_name(tmp_path):
    proof.guarded(first_part(ONE, tmp_path))
    first_part(ONE, tmp_path)()
    assert proof.bits(proof.guarded(rest(ONE, tmp_path)).result) == uninterrupted(ONE)


@pytest.mark.parametrize("changed", [{"max_steps": 20}, {"max_length": 128}], ids=["more steps", "a longer limit"])
def test_a_resume_with_settings_that_would_keep_the_pairs(tmp_path, changed):
    rows = [pair(chosen=f"{LONG} left", rejected=f"{LONG} right")] * 4 + sound(MANY)
    proof.guarded(first_part(rows, tmp_path, max_length=32))
    run = proof.guarded(rest(rows, tmp_path, **{"max_length": 32} | changed))
    assert run.result[0] == 12 and "dropped again; 12 remain" in run.printed[-1]


def test_a_reward_model(tmp_path):
    rows = [{"chosen": row["prompt"] + row["chosen"], "rejected": row["prompt"] + row["rejected"]} for row in MANY]
    first_part(rows, tmp_path, "Reward")()
    assert proof.bits(proof.guarded(rest(rows, tmp_path, "Reward")).result) == uninterrupted(rows, "Reward")


def test_pairs_that_cannot_be_put_back_stop_the_resume(tmp_path):
    first_part(MANY, tmp_path)()
    action = rest(
        MANY, tmp_path, change=lambda trainer: setattr(trainer, "train_dataset", trainer.train_dataset.shuffle(0))
    )
    assert "identical-pair=warn" in str(proof.guarded(action).result.error)
    assert proof.bits(proof.guarded(action, rules=f"{RULE}=warn").result) == proof.bits(action())


def test_a_healthy_run_leaves_no_marker_and_resumes_quietly(tmp_path):
    proof.guarded(first_part(sound(MANY), tmp_path))
    proof.untouched(rest(sound(MANY), tmp_path))
    assert not markers(tmp_path)


def times_seen(change=lambda _: None, **settings):
    """How often the most often seen row is trained on, and how many rows there are."""

    def action():
        trainer, seen = rig.build("DPO", pairs(8, [0, 2, 4, 6]), **settings), Counter()
        change(trainer)

        def note(_, arguments, output):
            seen.update(map(str, arguments[0][:2].tolist()) if output.requires_grad else ())

        trainer.model.get_input_embeddings().register_forward_hook(note)
        trainer.train()
        return max(seen.values()), len(trainer.train_dataset)

    return action


def test_max_steps_that_was_worked_out_from_all_rows():
    assert prove(times_seen(max_steps=4), RULE, "warn", "max_steps=4 is fixed", "more epochs").result == (1, 8)
    assert proof.guarded(times_seen(max_steps=4), rules=f"{RULE}=fix").result == (2, 4)


def test_max_steps_that_repeats_no_pair():
    assert prove(times_seen(max_steps=2), RULE, "fix").result == (1, 4)


@pytest.mark.parametrize(("steps", "expected"), [(4, (1, 8)), (6, (3, 4))], ids=["from all rows", "from those left"])
def test_max_steps_that_is_set_later(steps, expected):
    action = times_seen(lambda trainer: setattr(trainer.args, "max_steps", steps), **ONE_EPOCH)
    assert proof.guarded(action).result == expected


def test_a_scheduler_that_was_made_beforehand():
    def action():
        model = rig.load()
        optimizer = torch.optim.AdamW(model.parameters())
        given = {"optimizers": (optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8))}
        return training("DPO", MANY, model=lambda: model, given=given, **ONE_EPOCH)()

    assert prove(action, RULE, "warn", "your own scheduler").result.steps == 8
