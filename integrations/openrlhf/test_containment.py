"""A bug in any guard costs one warning, and never the run."""

import deepspeed
import torch
from accelerate.utils.deepspeed import DeepSpeedEngineWrapper
from openrlhf import models
from openrlhf.datasets import PromptDataset

from integrations import checking, containment, proof
from integrations.openrlhf import cpu_cli, test_checkpoints
from integrations.openrlhf.cpu_cli import training
from integrations.openrlhf.ppo_ray.command import HAS_EXECUTORS, RUNS_HERE, in_one_process, rows
from integrations.openrlhf.rig import HAS_KTO, pair, strategy, table, unpaired


def step_under_accelerate():
    """DeepSpeed's layer has a hook for the trainers that run on accelerate, which OpenRLHF's do not."""
    with cpu_cli._on_cpu():
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        optimizer, settings = torch.optim.AdamW(model.parameters()), {"train_batch_size": 1}
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
        DeepSpeedEngineWrapper(engine).backward(engine(torch.ones(1, 2)).sum())
    return model.state_dict()


@RUNS_HERE
@proof.together_and_alone
def test_a_bug_in_each_hook(contained_errors_fail_the_test, tmp_path, alone):
    actions = [
        training("dpo", [pair(f"Door {number}?") for number in range(4)], ckpt__save_steps=1, ckpt__path=tmp_path),
        training("sft", [{"input": "Door?", "output": " left"}] * 4, data__output_key="output"),
        lambda: len(PromptDataset(table([{"input": "Door?"}]), proof.tokenizer(), strategy(input_key="input"))),
        *[lambda: len(unpaired([{"input": "Door?", "output": " left", "label": 1}]))] * HAS_KTO,
    ]
    actions += [in_one_process(rows(size=4), algo__dynamic_filtering_enable=True)]
    actions += [
        lambda: models.get_llm_for_sequence_regression(
            proof.model_folder("SequenceClassification"), "reward", attn_implementation="eager"
        ).state_dict()
    ]
    actions += [step_under_accelerate, test_checkpoints.resuming("offline", ckpt__save_steps=1, ckpt__max_num=1)]
    if HAS_EXECUTORS:
        held_out = checking.write_jsonl(tmp_path / "eval.jsonl", rows(size=1))
        actions += [in_one_process(rows(size=4), eval__dataset=held_out, eval__steps=1, ckpt__best_metric_key="none")]
    assert not containment.break_each_hook(
        ["openrlhf", "deepspeed"], actions, contained_errors_fail_the_test, alone=alone
    )


@RUNS_HERE
@proof.together_and_alone
def test_a_bug_in_each_check(contained_errors_fail_the_test, alone):
    rules = containment.break_each_check(in_one_process(rows(size=4)), contained_errors_fail_the_test, alone=alone)
    assert {"batch-stride", "cut-text", "no-signal", "non-finite-step", "frozen-weights"} <= rules
