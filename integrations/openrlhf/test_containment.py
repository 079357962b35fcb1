"""A bug in any guard costs one warning, and never the run."""

from openrlhf.datasets import PromptDataset

from integrations import containment, proof
from integrations.openrlhf.cpu_cli import training
from integrations.openrlhf.rig import HAS_KTO, VERSION, pair, strategy, table, unpaired
from integrations.proof import needs


@needs(VERSION >= (0, 8, 11), "--attn_implementation flag, which a CPU needs")
def test_each_hook_in_turn(contained_errors_fail_the_test):
    actions = [
        training("dpo", [pair(f"Door {number}?") for number in range(4)]),
        training("sft", [{"input": "Door?", "output": " left"}] * 4, data__output_key="output"),
        lambda: len(PromptDataset(table([{"input": "Door?"}]), proof.tokenizer(), strategy(input_key="input"))),
        *[lambda: len(unpaired([{"input": "Door?", "output": " left", "label": 1}]))] * HAS_KTO,
    ]
    assert not containment.break_each_hook("openrlhf", actions, contained_errors_fail_the_test)
