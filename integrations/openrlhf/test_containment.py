"""A bug in any guard costs one warning, and never the run."""

from openrlhf import models
from openrlhf.datasets import PromptDataset

from integrations import checking, containment, proof
from integrations.openrlhf.cpu_cli import training
from integrations.openrlhf.ppo_ray.command import HAS_EXECUTORS, RUNS_HERE, in_one_process, rows
from integrations.openrlhf.rig import HAS_KTO, pair, strategy, table, unpaired


@RUNS_HERE
def test_each_hook_in_turn(contained_errors_fail_the_test, tmp_path):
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
    if HAS_EXECUTORS:
        held_out = checking.write_jsonl(tmp_path / "eval.jsonl", rows(size=1))
        actions += [in_one_process(rows(size=4), eval__dataset=held_out, eval__steps=1, ckpt__best_metric_key="none")]
    assert not containment.break_each_hook("openrlhf", actions, contained_errors_fail_the_test)


@RUNS_HERE
def test_each_check_in_turn(contained_errors_fail_the_test):
    rules = containment.break_each_check(in_one_process(rows(size=4)), contained_errors_fail_the_test)
    assert {"batch-stride", "cut-text", "no-signal", "non-finite-step", "frozen-weights"} <= rules
