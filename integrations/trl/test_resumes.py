"""A real Trainer resumes, and what it is said to repeat, skip or ignore is compared with what it does."""

import collections
import functools
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import transformers

from integrations import checking, proof
from integrations.proof import long_tail, prove, untouched
from integrations.spoiling import cut, rewritten
from integrations.trl import rig
from integrations.trl.test_checkpoints import WITH_PEFT, with_lora

ROWS = [{"text": f"Door {number}"} for number in range(16)]
SETTINGS = rig.ONE_EPOCH | {"save_strategy": "steps", "save_steps": 2}
RULE = "bad-resume"


class Trained(NamedTuple):
    rows: list
    rate: float
    weights: object


def train(rows=ROWS, resume=None, **settings):
    trainer, seen = rig.build("SFT", rows, **SETTINGS | settings), []
    collate = trainer.training_step

    def note(model, inputs, *args, **kwargs):
        seen.extend(
            tuple(ids[mask.bool()].tolist())
            for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
        )
        return collate(model, inputs, *args, **kwargs)

    trainer.training_step = note
    trainer.train(resume_from_checkpoint=resume)
    return Trained(seen, trainer.optimizer.param_groups[0]["lr"], rig.weights(trainer))


@functools.cache
def first_run(**settings):
    folder = tempfile.mkdtemp(dir=proof.SCRATCH.name)
    return folder, train(output_dir=folder, **settings)


def resuming(step=4, spoil=None, first=None, **settings):
    """An action that goes on in a copy of the first run's folder, from which later checkpoints are gone."""
    source = first_run(**first or {})[0]

    def action():
        folder = Path(tempfile.mkdtemp(dir=proof.SCRATCH.name))
        for earlier in (step - 2, step):
            shutil.copytree(f"{source}/checkpoint-{earlier}", folder / f"checkpoint-{earlier}")
        if spoil:
            spoil(folder / f"checkpoint-{step}")
        return train(**{"output_dir": str(folder), "resume": True} | (first or {}) | settings)

    return action


@pytest.mark.parametrize(
    "first",
    [
        {"lr_scheduler_type": "linear"},
        pytest.param({"model": with_lora}, marks=WITH_PEFT),
        *long_tail(
            {"lr_scheduler_type": "cosine", "warmup_steps": 6},
            {"gradient_accumulation_steps": 2, "num_train_epochs": 3},
            {"per_device_train_batch_size": 3, "num_train_epochs": 2},
            {"per_device_train_batch_size": 3, "dataloader_drop_last": True},
            {"max_steps": 11},
            {"optim": "adafactor"},
        ),
    ],
)
def test_a_true_continuation_is_quiet(first):
    assert untouched(resuming(first=first)).weights.equal(first_run(**first)[1].weights)


@pytest.mark.parametrize(
    "settings", [{"num_train_epochs": 2}, *long_tail({"max_steps": 6}, {"ignore_data_skip": True})]
)
def test_another_end_is_quiet(settings):
    assert untouched(resuming(**settings)).rows


@proof.needs(rig.TRANSFORMERS >= (5, 5), "way to resume with another micro-batch")
def test_the_same_rows_in_other_micro_batches_are_quiet():
    resumed = untouched(
        resuming(gradient_accumulation_steps=2, first={"per_device_train_batch_size": 2}, per_device_train_batch_size=1)
    )
    assert resumed.rows


@pytest.mark.parametrize(
    ("name", "rows", "settings"),
    [
        ("GRPO", rig.PROMPTS[:5], {"given": {"reward_funcs": rig.alternating}}),
        *long_tail(("SFT", ROWS[:13], {}), ("DPO", rig.stream([rig.pair()] * 40), {})),
    ],
)
def test_a_job_that_is_resumed_again_and_again(name, rows, settings):
    def action():
        folder = tempfile.mkdtemp(dir=proof.SCRATCH.name)
        options = settings | {"output_dir": folder, "save_strategy": "steps", "save_steps": 1}
        for steps in (1, 2, 5, 6):
            trainer = rig.build(
                name, rows() if callable(rows) else rows, **options, max_steps=steps, gradient_accumulation_steps=2
            )
            trainer.train(resume_from_checkpoint=steps > 1)
        return rig.weights(trainer)

    run = proof.guarded(action)
    # transformers 4 does lose its place on the way.
    assert (rig.TRANSFORMERS < (5,) or not run.findings) and "dataset has changed" not in str(run.findings)
    assert proof.bits(run.result) == proof.bits(action())


def test_a_finished_job_that_is_queued_again_is_quiet():
    assert untouched(resuming(8)).rows == []


def test_a_checkpoint_past_the_end():
    shown = prove(resuming(6, rows=ROWS[:8]), "zero-steps", "raise", "after step 6", "ends at step 4")
    assert shown.bare.rows == []
    assert proof.guarded(resuming(6, rows=ROWS[:8], max_steps=7)).result.rows


def test_a_new_rate_and_both_fixes():
    shown = prove(resuming(learning_rate=1e-5), RULE, "warn", "rate of 1e-05, and goes on with 0.01")
    assert shown.bare.rate == 0.01
    folder = f"{first_run()[0]}/checkpoint-4"
    loaded = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, folder)
    assert untouched(lambda: train(model=loaded, learning_rate=1e-5)).rate == 1e-5
    assert untouched(resuming(learning_rate=0.01)).rate == 0.01


def test_a_callback_that_sets_the_new_rate_is_quiet():
    class SetsTheRate(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, lr_scheduler, **_):
            lr_scheduler.base_lrs = [args.learning_rate] * len(lr_scheduler.base_lrs)

    assert untouched(resuming(learning_rate=1e-5, given={"callbacks": [SetsTheRate()]})).rate == 1e-5


@pytest.mark.parametrize(
    ("first", "now"),
    [
        ({}, {"gradient_accumulation_steps": 2}),
        *long_tail(({"gradient_accumulation_steps": 2}, {"gradient_accumulation_steps": 1})),
    ],
)
def test_the_rows_that_another_batch_size_skips_or_repeats(first, now):
    first = first | {"num_train_epochs": 2}
    shown = prove(resuming(first=first, **now), RULE, "warn", "rows for each step")
    before = first_run(**first)[1].rows[: 4 * 2 * first.get("gradient_accumulation_steps", 1)]
    times = collections.Counter([*before, *shown.bare.rows]).values()
    assert shown.finding.details["skipped"] == sum(max(2 - each, 0) for each in times)
    assert shown.finding.details["repeated"] == sum(max(each - 2, 0) for each in times)


def test_the_rest_of_a_later_epoch_is_reported_exactly_where_it_comes_in_another_order():
    first = {"num_train_epochs": 2}
    run = proof.guarded(resuming(12, first=first))
    assert run.rules == ([] if run.result.rows == first_run(**first)[1].rows[24:] else [RULE]), run.findings
    assert all("about 4 rows will be skipped" in each.message for each in run.findings)


def test_another_dataset():
    shown = prove(resuming(rows=ROWS[:13]), RULE, "warn", "the dataset has changed", "about ")
    assert set(shown.bare.rows) & set(first_run()[1].rows[:8])


def test_an_optimizer_that_starts_afresh():
    shown = prove(resuming(spoil=lambda folder: (folder / "optimizer.pt").unlink()), RULE, "warn", "starts afresh")
    assert not shown.bare.weights.equal(first_run()[1].weights)


RENAMED = rewritten(lambda tensors: {f"old.{name}": each for name, each in tensors.items()})


@pytest.mark.parametrize(
    ("spoil", "first", "text"),
    [
        (RENAMED, {}, "11 of the 11 trained tensors did not load"),
        (cut("model.safetensors"), {}, "model.safetensors is cut short"),
        pytest.param(RENAMED, {"model": with_lora}, "2 of the 2 trained tensors did not load", marks=WITH_PEFT),
        *long_tail((cut("optimizer.pt"), {}, "optimizer.pt is cut short"), (cut("trainer_state.json"), {}, "is torn")),
    ],
)
def test_it_stops_and_names_the_newest_whole_checkpoint(spoil, first, text):
    shown = prove(resuming(spoil=spoil, first=first), RULE, "raise", text, "checkpoint-2, as that is the newest whole")
    unbroken = first_run(**first)[1].weights
    assert isinstance(shown.bare, proof.Crash) or not shown.bare.weights.equal(unbroken)
    named = shown.finding.message.partition("resume from ")[2].partition(",")[0]
    assert untouched(lambda: train(resume=named, **first)).weights.equal(unbroken)


def test_a_checkpoint_that_only_the_config_names():
    folder = f"{first_run()[0]}/checkpoint-4"
    shown = prove(lambda: train(resume_from_checkpoint=folder), RULE, "warn", "which train() does not read")
    assert len(shown.bare.rows) == 16
    assert len(untouched(lambda: train(resume_from_checkpoint=folder, resume=folder)).rows) == 8


@pytest.mark.processes
def test_check_shows_it_for_a_command_that_resumes():
    folder = f"{first_run()[0]}/checkpoint-4"
    script = f"from integrations.trl.test_resumes import train; train(resume={folder!r}, learning_rate=1e-5)"
    done, outcome = checking.command("-c", script)
    (finding,) = outcome["findings"]
    assert done.returncode == 0 and "goes on with 0.01" in finding["message"], done.stderr
