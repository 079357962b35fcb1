import threading

import pytest
import torch

from integrations import proof
from integrations.proof import needs, prove, untouched
from integrations.trl import rig
from integrations.trl.rig import PROMPTS, TRANSFORMERS, VERSION

OLD_PAGED = VERSION >= (0, 23) and TRANSFORMERS < (5,)
NEW_PAGED = VERSION >= (1, 10)
SCORED = {"reward_funcs": rig.alternating}
CONTINUOUS = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"num_blocks": 16, "max_batch_tokens": 64},
    "max_steps": 1,
}


@pytest.fixture
def gpu_memory(monkeypatch):
    """Stands in for the one question that transformers 4 can only ask of a GPU."""
    from transformers.generation.continuous_batching import cache

    monkeypatch.setattr(cache, "get_device_and_memory_breakdown", lambda: (torch.device("cpu"), 8 << 30, 0, 0))


@needs(OLD_PAGED, "use_transformers_paged on transformers 4")
def test_online_dpo_ends_in_the_workers_error_not_numpys():
    action = rig.training("OnlineDPO", PROMPTS, given=SCORED, use_transformers_paged=True)
    shown = prove(action, "generation-failed", "raise", "4 of 4 prompts", "the worker raised", "use_transformers_paged")
    assert shown.bare.is_a(ValueError, "zero-size array")


@needs(OLD_PAGED and TRANSFORMERS < (4, 57), "crash in paged sampling")
def test_another_cause_gives_another_diagnosis(gpu_memory):
    action = rig.training("GRPO", PROMPTS, given=SCORED, use_transformers_paged=True)
    prove(action, "generation-failed", "raise", "IndexError", "Dimension out of range")


@needs(OLD_PAGED, "use_transformers_paged on transformers 4")
def test_a_caller_other_than_trl_gets_its_partial_results():
    model = rig.build("GRPO", PROMPTS, given=SCORED).model
    assert untouched(lambda: model.generate_batch([[1, 2]], progress_bar=False)) == {}


def out_of_memory_at(name, forward):
    def action():
        trainer = rig.build(name, PROMPTS, given=SCORED, **CONTINUOUS)
        calls = []

        def fail(*_):
            calls.extend([None] * (threading.current_thread() is not threading.main_thread()))
            if len(calls) == forward and threading.current_thread() is not threading.main_thread():
                raise RuntimeError("out of memory on purpose")

        trainer.model.model.layers[0].register_forward_pre_hook(fail)
        return rig.finish(trainer).steps

    return action


@needs(NEW_PAGED, "use_transformers_continuous_batching")
@pytest.mark.parametrize("name", rig.GROUP_TRAINERS)
def test_an_error_in_mid_decode_is_not_trained_on(name):
    phrases = ["out of memory on purpose", "use_transformers_continuous_batching=False"]
    bare = prove(out_of_memory_at(name, 3), "generation-failed", "raise", *phrases).bare
    assert bare == 1 if VERSION >= (1, 20) else isinstance(bare, proof.Crash)


@needs(NEW_PAGED, "use_transformers_continuous_batching")
def test_healthy_continuous_batching():
    assert untouched(out_of_memory_at("GRPO", 0)) == 1


@needs(OLD_PAGED or NEW_PAGED, "paged generation that runs on a CPU")
def test_completions_go_to_their_own_prompts(request):
    rows = [{"prompt": "one two three"}, {"prompt": "red green blue"}]
    model = rig.build("GRPO", rows, given=SCORED).model
    # The second prompt's first token ends it, so it finishes first.
    stop = int(model(torch.tensor([proof.tokenizer()(rows[1]["prompt"]).input_ids])).logits[0, -1].argmax())

    def first_tokens(**paged):
        seen = []

        def score(completions, completion_ids, **_):
            seen.extend(ids[0] for ids in completion_ids)
            return rig.alternating(completions)

        settings = {"per_device_train_batch_size": 4, "shuffle_dataset": False, "max_steps": 1} | paged
        greedy = {"do_sample": False, "eos_token_id": stop}
        rig.build("GRPO", rows, given={"reward_funcs": score}, generation_kwargs=greedy, **settings).train()
        return seen

    if NEW_PAGED:
        assert proof.fixed_upstream(lambda: first_tokens(**CONTINUOUS), "generation-order") == first_tokens()
        return
    request.getfixturevalue("gpu_memory")
    shown = prove(lambda: first_tokens(use_transformers_paged=True), "generation-order", "fix")
    assert shown.bare != shown.result == first_tokens()


def rollout(lengths):
    def generate(prompts, trainer):
        words = proof.tokenizer()
        completions = [[7, 8, words.eos_token_id][3 - length :] for length in lengths]
        return {
            "prompt_ids": [words(prompt).input_ids for prompt in prompts],
            "completion_ids": completions,
            "logprobs": [[-1.0] * len(ids) for ids in completions],
        }

    return rig.training("GRPO", PROMPTS, given=SCORED | {"rollout_func": generate}, max_steps=1)


@needs(VERSION >= (1, 0), "rollout_func without vLLM")
def test_a_rollout_with_no_tokens():
    assert prove(rollout([3, 0]), "empty-response", "raise", "row 1", "rollout_func").bare.is_a(IndexError)
    untouched(rollout([3, 1]))
