"""Healthy OpenRLHF runs that their owners have customised: the same bits and no false word, in every mode."""

import inspect
import itertools
from unittest import mock

from openrlhf.datasets import RewardDataset, SFTDataset
from openrlhf.trainer import dpo_trainer

from integrations import proof
from integrations.openrlhf import rig
from integrations.openrlhf.cpu_cli import training
from integrations.openrlhf.rig import VERSION, items, pair, pairs
from integrations.proof import needs
from integrations.proof import untouched_in_every_mode as untouched

EQUAL = [pair(f"Door {number}?", " left now", " left now") for number in range(4)]
GOOD = [pair(f"Door {number}?") for number in range(4)]
on_deepspeed = needs(VERSION >= (0, 8, 11), "--attn_implementation flag, which a CPU needs")


def with_negative(item, token):
    chosen, mask, rejected, *rest = item
    return chosen, mask, rejected.index_fill(1, mask[0, :1], token), *rest


def test_items_that_change_with_each_read():
    class Counting(RewardDataset):
        reads = 0

        def __getitem__(self, row):
            self.reads += 1
            item = super().__getitem__(row)
            return with_negative(item, self.reads) if self.reads > 2 else item

    assert len(untouched(lambda: items(pairs(EQUAL, cls=Counting)), allow=["identical-pair"])) == 4


def test_items_that_draw_on_something_outside_the_dataset():
    def action():
        tokens = itertools.count(5)

        class Drawing(RewardDataset):
            def __getitem__(self, row):
                return with_negative(super().__getitem__(row), next(tokens))

        return items(pairs(EQUAL, cls=Drawing))

    assert len(untouched(action, allow=["identical-pair"])) == 4


def test_a_collator_that_makes_the_negatives():
    class Collating(RewardDataset):
        def collate_fn(self, rows):
            return super().collate_fn([with_negative(row, 5) for row in rows])

    def action():
        dataset = pairs(EQUAL, cls=Collating)
        return dataset.collate_fn(items(dataset))

    assert len(untouched(action, allow=["identical-pair"])[0]) == 4


def test_a_loss_mask_of_the_owners():
    class EveryTurn(SFTDataset):
        def get_loss_mask(self, input_ids, row):
            return input_ids.float().clamp(max=1)

    rows = [{"input": [*proof.chat("Hi"), {"role": "gpt", "content": "Hello"}]}] * 2
    dataset = untouched(lambda: items(rig.sft(rows, 96, chat=True, output_key=None, multiturn=True, cls=EveryTurn)))
    assert dataset[0][2].any()


def command_with(make_trainer, rows):
    def action():
        cls = make_trainer()
        with mock.patch.object(dpo_trainer, "DPOTrainer", cls):
            return training("dpo", rows)()

    return action


@on_deepspeed
def test_a_trainer_whose_loss_learns_from_equal_pairs():
    def make_trainer():
        class Favouring(dpo_trainer.DPOTrainer):
            def concatenated_forward(self, *args):
                chosen, rejected, *rest = super().concatenated_forward(*args)
                return chosen, rejected.detach(), *rest

        return Favouring

    assert untouched(command_with(make_trainer, EQUAL), allow=["identical-pair"])


@on_deepspeed
def test_a_copy_of_a_trainer_is_named():
    def make_trainer():
        namespace = vars(dpo_trainer) | {"__name__": "recipe"}
        exec(inspect.getsource(dpo_trainer.DPOTrainer), namespace)
        return namespace["DPOTrainer"]

    (line,) = proof.guarded(command_with(make_trainer, GOOD)).printed
    assert "recipe.DPOTrainer is only partly guarded" in line
