"""Healthy offline runs that their owners have customised: the same bits and no false word, in every mode."""

import pytest
import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import TrainerCallback
from trl.trainer.dpo_trainer import DataCollatorForPreference

from integrations import proof
from integrations.proof import untouched_in_every_mode as untouched
from integrations.trl import rig
from integrations.trl.rig import VERSION, pair, training

IDS = "ids" if VERSION >= (0, 29) else "input_ids"
CHOSEN, REJECTED = f"chosen_{IDS}", f"rejected_{IDS}"
EQUAL = [pair(f"Door {number}?", " left now", " left now") for number in range(4)]
MIXED = [*EQUAL[:2], pair(), pair("Which door?")]
TEXTS = [{"text": "The door is on the left."}] * 16
MASKED = [{"input_ids": [5, 6, 7], "labels": [-100] * 3}] * 4
READY = {"dataset_kwargs": {"skip_prepare_dataset": True}}
DPO, SFT, REWARD = (rig.classes(name)[0] for name in ("DPO", "SFT", "Reward"))


def keeps_its_pairs(action):
    """That they are identical in the dataset is true, so a warning may say so."""
    result = untouched(action, allow=["identical-pair"])
    return result.moved and result.rows == 4


def with_negatives(rows):
    return [row | {REJECTED: list(row[CHOSEN])[::-1]} for row in rows]


class Reversing(DataCollatorForPreference):
    def torch_call(self, rows):
        return super().torch_call(with_negatives(rows))


@pytest.mark.parametrize("collator", [Reversing(0), lambda rows: DataCollatorForPreference(0)(with_negatives(rows))])
def test_a_collator_that_makes_the_negatives(collator):
    assert keeps_its_pairs(training("DPO", EQUAL, given={"data_collator": collator}))


def test_a_collator_that_the_subclass_sets():
    class Own(DPO):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.data_collator = Reversing(0)

    assert keeps_its_pairs(training("DPO", EQUAL, cls=Own))


@pytest.mark.parametrize(
    "customise",
    [
        lambda trainer: setattr(trainer, "data_collator", Reversing(0)),
        lambda trainer: setattr(trainer, "compute_loss", lambda *args, **_: 2 * DPO.compute_loss(trainer, *args)),
    ],
)
def test_a_collator_or_loss_that_is_assigned_later(customise):
    def action():
        trainer = rig.build("DPO", MIXED, **rig.ONE_EPOCH)
        customise(trainer)
        return rig.finish(trainer)

    assert keeps_its_pairs(action)
    assert "put them back" in proof.guarded(action).printed[-1]
    assert proof.guarded(action, rules="identical-pair=fix").result.rows == 2


def test_a_transform_that_makes_the_negatives():
    def reverse(columns):
        return columns | {REJECTED: [ids[::-1] for ids in columns[CHOSEN]]}

    class Own(DPO):
        def _prepare_dataset(self, *args, **kwargs):
            return super()._prepare_dataset(*args, **kwargs).with_transform(reverse)

    assert keeps_its_pairs(training("DPO", EQUAL, cls=Own, remove_unused_columns=False))


def test_negatives_that_the_subclass_adds_to_the_dataset():
    class Own(DPO):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.train_dataset = self.train_dataset.map(lambda row: with_negatives([row])[0])

    assert untouched(training("DPO", EQUAL, cls=Own)).moved


class AddsALossTerm:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        size = sum(each.square().mean() for each in model.parameters())
        return super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch) + size


@pytest.mark.parametrize("name", ["DPO", "Reward"])
def test_a_loss_term_of_the_owners(name):
    rows = [rig.row_for(name) | {"rejected": rig.row_for(name)["chosen"]}] * 2 + [rig.row_for(name)] * 2
    assert keeps_its_pairs(training(name, rows, cls=type("Own", (AddsALossTerm, rig.classes(name)[0]), {})))


def test_a_sampler_that_counts_on_the_rows_that_were_given():
    class Curriculum(DPO):
        def _get_train_sampler(self, *args):
            return [3, 2, 1, 0]

    assert keeps_its_pairs(training("DPO", MIXED, cls=Curriculum))


def test_a_loader_that_serves_other_data():
    class Own(SFT):
        def get_train_dataloader(self):
            return DataLoader([{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 4, 2, collate_fn=self.data_collator)

    assert untouched(training("SFT", MASKED, cls=Own, **READY), allow=["no-loss-tokens"]).moved


def test_a_loss_that_needs_no_labels():
    class Distilling(SFT):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(input_ids=inputs["input_ids"]).logits.square().mean()

    assert untouched(training("SFT", MASKED, cls=Distilling, **READY), allow=["no-loss-tokens"]).moved


def test_a_dataset_of_the_owners_is_read_no_more_often():
    class Augmenting(torch.utils.data.Dataset):
        column_names = ("input_ids", "labels")
        reads = 0

        def __len__(self):
            return 4

        def __getitem__(self, row):
            self.reads += 1
            ids = [5 + self.reads, *torch.randint(5, 99, (3,)).tolist()]
            return {"input_ids": ids, "labels": ids}

    class Own(SFT):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.train_dataset = Augmenting()

    assert untouched(training("SFT", MASKED, cls=Own, **READY)).moved


def numbered_stream():
    rows = [{"input_ids": [50 + row, 6, 7], "labels": [50 + row, 6, 7]} for row in range(40)]
    return Dataset.from_list(rows).to_iterable_dataset(num_shards=4)


def test_a_stream_that_is_resumed_from_its_state():
    def first_row():
        interrupted, resumed = numbered_stream(), numbered_stream()
        list(zip(range(12), interrupted, strict=False))
        resumed.load_state_dict(interrupted.state_dict())
        trainer = rig.build("SFT", resumed, **READY)
        return next(iter(trainer.train_dataset))["input_ids"][0] - 50, trainer.train_dataset is resumed

    assert untouched(first_row) == (12, True)


@pytest.mark.parametrize("name", ["DPO", "SFT", *["Reward"] * (VERSION >= (0, 24))])
def test_a_streams_state_keeps_its_layout(name):
    def state():
        stream = rig.build(name, rig.stream([rig.row_for(name)] * 8)(), max_length=64).train_dataset
        next(iter(stream))
        return type(stream), stream.state_dict()

    assert untouched(state)[1]


@pytest.mark.parametrize("event", ["on_train_begin", "on_epoch_begin", "on_substep_end"])
def test_a_callback_that_stops_the_run_before_its_first_step(event):
    def stop(self, args, state, control, **_):
        control.should_training_stop = True

    given = {"callbacks": [type("Deadline", (TrainerCallback,), {event: stop})()]}
    assert untouched(training("SFT", TEXTS, given=given, gradient_accumulation_steps=4)).steps == 0


def test_training_twice_and_resuming_a_finished_run():
    def action():
        trainer = rig.build("DPO", [pair()] * 4, save_strategy="steps", save_steps=2)
        trainer.train()
        trainer.train(resume_from_checkpoint=True)
        return rig.finish(trainer)

    assert untouched(action).moved


def test_a_filter_of_the_owners_is_not_reported_as_trls():
    class Own(SFT):
        def _prepare_dataset(self, dataset, *args, **kwargs):
            return super()._prepare_dataset(dataset.filter(lambda row: row["text"]), *args, **kwargs)

    assert untouched(training("SFT", [{"text": ""}, *TEXTS[:4]], cls=Own)).rows == 4
