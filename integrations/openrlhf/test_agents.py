"""Agents, whole rows, the reference, and rewards that the command names and does not use."""

import pytest

from integrations import proof, vocabularies
from integrations.openrlhf import rig
from integrations.openrlhf.cpu_cli import training
from integrations.openrlhf.ppo_ray import command
from integrations.openrlhf.ppo_ray.command import HERE, RUNS_HERE, WITH_EXECUTORS, in_one_process, rows
from integrations.proof import chat, prove, untouched

SEARCHING = {"train__agent_func_path": HERE / "searching.py", "reward__remote_url": None}
if rig.VERSION[:2] == (0, 9):  # there an agent crashes without this limit
    SEARCHING["max_new_tokens"] = 8
WITH_A_REFERENCE = {"algo__kl__init_coef": 0.01}


@WITH_EXECUTORS
def test_an_agent_of_two_turns():
    assert untouched(in_one_process(rows(size=4), **SEARCHING)).has_moved
    action = in_one_process(rows("none", "one range", size=4), **SEARCHING)
    prove(action, "unsampled-token", "warn", "4 of 4 rollouts", "after turn 1", "dataset row 2", "action_ranges")


@WITH_EXECUTORS
@pytest.mark.processes
@pytest.mark.long_tail
def test_that_agent_on_ray():
    job = command.on_ray(rows("none", "one range", size=4), guarded=True, **SEARCHING)
    assert job.done.returncode == 0 and job.rules == ["unsampled-token"], job.output
    assert "dataset row 2" in job.messages("unsampled-token")[0]


@WITH_EXECUTORS
@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        (SEARCHING | {"reward__remote_url": "marks.py"}, ["'marks.py'", "agent"]),
        *proof.long_tail(
            ({"reward__remote_url": f"{HERE / 'reward.py'},marks.py"}, ["'marks.py'", "only the first"]),
            ({"reward__model_name_or_path": "judge"}, ["reward model", "takes its place"]),
        ),
    ],
)
def test_a_reward_that_is_never_asked(flags, phrases):
    assert prove(in_one_process(rows(size=4), **flags), "unused-setting", "warn", *phrases).bare.has_moved


@RUNS_HERE
@pytest.mark.parametrize("in_the_loss", [None, *proof.long_tail(True)])
def test_a_reference_that_is_run_in_another_way(in_the_loss, monkeypatch):
    from openrlhf.trainer.ray.launcher import ReferenceModelActor

    action = in_one_process(rows(size=4), **WITH_A_REFERENCE, algo__kl__use_loss=in_the_loss)
    untouched(action)
    actor = ReferenceModelActor.__ray_metadata__.modified_class
    forward = actor.forward
    monkeypatch.setattr(actor, "forward", lambda *args, **kwargs: forward(*args, **kwargs) * 1.1)
    prove(action, "reference-mismatch", "warn", "run in different ways")


@RUNS_HERE
def test_dropout_in_dpo(tmp_path):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(proof.model_folder(), attention_dropout=0.9)
    model.model.norm.weight.data *= 40
    model.model.layers[0].self_attn.o_proj.weight.data *= 40
    for each in (model, proof.tokenizer()):
        each.save_pretrained(tmp_path)
    action = training(
        "dpo", [rig.pair(chosen=" left on" * 9, rejected=" right on" * 9)] * 4, model__model_name_or_path=tmp_path
    )
    prove(action, "reference-mismatch", "warn", "dropout of 0.9", "set attention_dropout to 0")


@pytest.mark.parametrize("question", ["And where does it blow from today?", "Rain?"])
def test_a_pair_with_two_histories(question):
    pairs = [{"chosen": chat("Wind?", "North"), "rejected": chat(question, "From the south")}] * 2

    def building(**options):
        return lambda: list(rig.pairs(pairs, 128, chat=True, prompt_key=None, **options).rejects)

    prove(building(is_dpo=True), "template-mismatch", "warn", "chosen and rejected differ before their last turn")
    untouched(building())


@pytest.mark.parametrize("family", ["qwen3", *proof.long_tail("qwen2_5", "llama3_1", "smollm2")])
def test_several_turns_with_reasoning(family):
    turns = chat(
        "Wind?", "<think>\nThe flag points south all day.\n</think>\n\nNorth", "And tomorrow, at noon?", "West"
    )
    words = vocabularies.load(family)

    def taught():
        ids, _, mask = rig.sft(
            [{"input": turns}] * 2, 128, chat=True, output_key=None, tokenizer=words, multiturn=True
        )[0]
        return words.decode(ids[0, 1:][mask[0, :-1] > 0])

    if family == "qwen3":  # it drops earlier reasoning, after OpenRLHF has measured the turn with it
        assert "tomorrow" in prove(taught, "template-mismatch", "warn", "text of the user's", "earlier turns").bare
    else:
        assert "tomorrow" not in untouched(taught)
