"""verl's supervised datasets, and its resuming. test_sft_command.py runs the whole command."""

import importlib.util
import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.utils.dataset.multiturn_sft_dataset import MultiTurnSFTDataset

from integrations import proof
from integrations.proof import Crash, chat, needs, prove, untouched
from integrations.verl import rig
from integrations.verl.rig import VERSION

LONG = " over the time" * 30
SYSTEM = [{"role": "system", "content": "Be brief."}]
SHORT, LONG_PROMPT, LONG_ANSWER = ("Door?", "Left."), (LONG, "Left."), ("Door?", LONG)
SINGLE_TURN = importlib.util.find_spec("verl.utils.dataset.sft_dataset") is not None
KINDS = ["messages", *["single turn"] * SINGLE_TURN]


def loss_tokens(rows, kind="messages", cls=MultiTurnSFTDataset, tokenizer=None, **settings):
    def action():
        config = OmegaConf.create({"max_length": 64, "truncation": "right"} | settings)
        if kind == "messages":
            chats = [{"messages": SYSTEM + chat(*row) if isinstance(row, tuple) else row} for row in rows]
            dataset = cls(rig.parquet(chats), tokenizer or proof.tokenizer(), config)
        else:
            from verl.utils.dataset.sft_dataset import SFTDataset

            pairs = [{"prompt": prompt, "response": answer} for prompt, answer in rows]
            dataset = SFTDataset(rig.parquet(pairs), tokenizer or proof.tokenizer(), config)
        return [int(dataset[row]["loss_mask"].sum()) for row in range(len(dataset))]

    return action


@pytest.mark.parametrize("kind", KINDS)
def test_rows_that_fit(kind):
    assert all(untouched(loss_tokens([SHORT, (" time" * 12, "Left.")], kind)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_that_fills_the_limit_and_an_answer_that_is_cut(kind):
    action = loss_tokens([SHORT, LONG_PROMPT, LONG_ANSWER], kind)
    shown = prove(action, "no-loss-tokens", "warn", "1 of 3 rows", "row 1", "data.max_length=64")
    assert [bool(count) for count in shown.bare] == [True, False, True]
    assert prove(action, "cut-text", "warn", "1 of 3 rows", "cuts off their end").finding.details["rows"] == [2]


@pytest.mark.parametrize("kind", KINDS)
def test_no_row_has_a_token_to_learn_from(kind):
    assert prove(loss_tokens([LONG_PROMPT] * 4, kind), "no-loss-tokens", "raise", "4 of 4 rows").bare == [0] * 4


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_row_with_the_default_truncation(kind):
    shown = prove(
        rig.in_a_run(loss_tokens([SHORT, LONG_ANSWER], kind, truncation="error")), "cut-text", "raise", "row 1", "dies"
    )
    assert isinstance(shown.bare, Crash)


def test_a_row_that_just_fits():
    tokens = len(
        proof.tokenizer()(proof.tokenizer().apply_chat_template(SYSTEM + chat(*LONG_ANSWER), tokenize=False))[
            "input_ids"
        ]
    )
    untouched(loss_tokens([LONG_ANSWER], max_length=tokens, truncation="error"))
    prove(loss_tokens([LONG_ANSWER], max_length=tokens - 1), "cut-text", "warn")


@needs(VERSION >= (0, 7), "dataset without padding")
def test_without_padding_the_end_is_cut_whichever_side_is_asked_for():
    assert (
        prove(
            loss_tokens([SHORT, LONG_PROMPT], truncation="left", pad_mode="no_padding"), "no-loss-tokens", "warn"
        ).bare[1]
        == 0
    )
    assert prove(loss_tokens([LONG_PROMPT], truncation="left"), "cut-text", "warn", "their start").bare[0]


def test_a_row_with_no_answer():
    shown = prove(loss_tokens([SHORT, ("Door?",)]), "no-loss-tokens", "warn", "no turn has the role 'assistant'")
    assert isinstance(shown.bare, Crash) if VERSION[:2] == (0, 6) else shown.bare[1] == 0


def test_a_dataset_that_makes_its_own_items_is_left_alone():
    class Everything(MultiTurnSFTDataset):
        def __getitem__(self, row):
            return {"loss_mask": torch.ones(4)}

    untouched(loss_tokens([LONG_PROMPT], cls=Everything))


def loader(workers=0):
    sampler = DistributedSampler(range(12), num_replicas=1, rank=0)
    return StatefulDataLoader(range(12), batch_size=4, sampler=sampler, drop_last=True, num_workers=workers)


def state_after(steps, workers=0):
    first = loader(workers)
    batches = iter(first)
    for _ in range(steps):
        next(batches)
    return first.state_dict()


def handler_at(folder, batches):
    engine = SimpleNamespace(save_checkpoint=lambda **_: None, load_checkpoint=lambda path: None)
    from verl.utils.checkpoint.checkpoint_handler import CheckpointHandler, OrchestrationMode

    return CheckpointHandler(engine, batches, default_local_dir=folder, mode=OrchestrationMode.RAY)


def resumed(step, workers=0, epochs=2):
    """Gives the number of batches in the first epoch after the checkpoint."""

    def action():
        folder, first = tempfile.mkdtemp(dir=proof.SCRATCH.name), loader(workers)
        with mock.patch.object(first, "state_dict", lambda: state_after(step, workers)):
            handler_at(folder, first).save_checkpoint(step)
        second = loader(workers)
        assert handler_at(folder, second).load_checkpoint() == step
        return len(list(second))

    return rig.in_a_run(action, f"trainer.total_epochs={epochs}")


@needs(VERSION >= (0, 7), "checkpoint handler that works without a process group")
@pytest.mark.parametrize("workers", [0, 1])
def test_resuming_at_the_end_of_an_epoch(workers):
    shown = prove(resumed(3, workers), "zero-steps", "fix", "after step 3", "0 of its 3 steps")
    assert (shown.bare, shown.result) == (0, 3)
    assert untouched(resumed(2, workers)) == 1
    untouched(resumed(3, workers, epochs=1))


@needs(VERSION[:2] == (0, 6), "FSDP trainer that resumes, and imports in its environment")
def test_the_fsdp_trainer_resumes_there_too(tmp_path):
    from verl.trainer.fsdp_sft_trainer import FSDPSFTTrainer

    torch.save(state_after(3), tmp_path / "data.pt")

    def action():
        trainer = object.__new__(FSDPSFTTrainer)
        vars(trainer).update(train_dataloader=loader(), resume_global_step=3, device_mesh=mock.Mock())
        trainer._load_dataloader_state(tmp_path)
        return len(list(trainer.train_dataloader))

    shown = prove(action, "zero-steps", "fix")
    assert (shown.bare, shown.result) == (0, 3)


def test_the_older_rl_trainer_resumes_there_too(tmp_path):
    (tmp_path / "global_step_3").mkdir()
    torch.save(state_after(3), tmp_path / "global_step_3" / "data.pt")

    def action():
        trainer = object.__new__(RayPPOTrainer)
        config = rig.config("trainer.resume_mode=resume_path", f"trainer.resume_from_path={tmp_path}/global_step_3")
        vars(trainer).update(config=config, train_dataloader=loader(), actor_rollout_wg=mock.Mock(), use_critic=False)
        trainer.total_training_steps = 3 * config.trainer.total_epochs
        trainer._load_checkpoint()
        return len(list(trainer.train_dataloader))

    if VERSION[:2] == (0, 7):
        shown = prove(action, "zero-steps", "fix")
        assert (shown.bare, shown.result) == (0, 3)
    else:  # before, the loop counts its epochs from 0; after, the state is not loaded
        assert proof.guarded(action).findings == []
