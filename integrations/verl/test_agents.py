"""Agent loops, and settings that name what the run never reaches."""

import functools
import tempfile
from pathlib import Path

import pytest
from verl.trainer.ppo import reward
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.utils import reward_score

from integrations import proof, vocabularies
from integrations.proof import needs, prove, untouched
from integrations.verl import rig
from integrations.verl.main_ppo import command
from integrations.verl.rig import VERSION

WITH_A_CLIENT = needs(VERSION >= (0, 9), "agent worker that runs without Ray")
if VERSION >= (0, 9):
    from integrations.verl import agents

SCORER, TOOLS = (Path(command.__file__).with_name(name) for name in ("reward.py", "tools.py"))
ROLLOUT = "actor_rollout_ref.rollout"
WITH_TOOLS = (f"{ROLLOUT}.multi_turn.enable=true", f"{ROLLOUT}.multi_turn.function_tool_path={TOOLS}")
CALL = '<tool_call>\n{"name": "gauge", "arguments": {"city": "Oslo"}}\n</tool_call>'
READ = "reward.custom_reward_function" if VERSION >= (0, 7, 1) else "custom_reward_function"
NOT_READ = "custom_reward_function" if VERSION >= (0, 7, 1) else "reward.custom_reward_function"


def letter_by_letter(_):
    """A tokenizer would join these."""
    return proof.tokenizer().convert_tokens_to_ids(list("there"))


def searching(loop="Search"):
    return agents.in_a_worker(getattr(agents, loop), letter_by_letter)


@WITH_A_CLIENT
@pytest.mark.parametrize("loop", ["Search", "MendsTheMask"])
def test_a_sound_agent(loop):
    assert untouched(searching(loop))["response_mask"].sum() == 20


@WITH_A_CLIENT
def test_verls_own_loops():
    words = vocabularies.load("qwen2_5")

    def reply(request):
        return [*words.encode("North." if "knots" in words.decode(request) else CALL), words.eos_token_id]

    options = {"model": proof.model_folder("CausalLM", words)}
    untouched(agents.in_a_worker("single_turn_agent", reply, **options))
    batch = untouched(agents.in_a_worker("tool_agent", reply, *WITH_TOOLS, **options))
    assert "knots" in words.decode(batch["responses"][0])


@WITH_A_CLIENT
@pytest.mark.parametrize(("loop", "phrase"), [("MasksByText", "3 of the 10 tokens"), ("ForgetsTheMask", "with loss")])
def test_a_page_under_the_loss(loop, phrase):
    shown = prove(
        searching(loop), "unsampled-token", "warn", phrase, "after turn 1", "step 3", "dataset row 4", "response_mask"
    )
    assert shown.finding.count == 2 and "north" not in shown.finding.message


@WITH_A_CLIENT
def test_an_agent_with_a_server_of_its_own_is_named():
    untouched(searching("AsksAnotherServer"))
    assert "AsksAnotherServer" in (text := proof.summary(searching("AsksAnotherServer"))) and "not compared" in text


def scoring(*overrides):
    def action():
        extra = {"num_examine": 0} if VERSION < (0, 7, 1) else {}
        manager = reward.load_reward_manager(rig.config(*overrides), proof.tokenizer(), **extra)
        return getattr(manager.compute_score, "__name__", "the user's")

    return action


def named(section, path=SCORER):
    return f"++{section}.path={path}", f"++{section}.name=compute_score"


def test_a_scorer_under_a_key_that_is_not_read():
    phrases = (f"{NOT_READ}.path, 'reward.py'", "built-in scorer", f"give it as {READ}.path")
    assert prove(scoring(*named(NOT_READ)), "unused-setting", "warn", *phrases).bare == "default_compute_score"
    assert untouched(scoring(*named(READ))) != "default_compute_score"
    untouched(scoring(*named(READ), *named(NOT_READ), f"++{READ}.reward_kwargs.helper=helper.py"))
    untouched(scoring())


def test_a_patch_of_the_built_in_scorer_may_read_any_key(monkeypatch):
    home = reward if hasattr(reward, "default_compute_score") else reward_score
    built_in = home.default_compute_score

    @functools.wraps(built_in)
    def patched(*arguments, **keywords):
        return built_in(*arguments, **keywords)

    monkeypatch.setattr(home, "default_compute_score", patched)
    assert untouched(scoring(*named(NOT_READ))) == "default_compute_score"


@needs(VERSION >= (0, 7, 1), "function that shows which file is loaded")
def test_two_scorers_and_an_entry_point_that_moves_the_key():
    from verl.experimental.reward_loop import migrate_legacy_reward_impl

    prove(scoring(*named(READ), *named(NOT_READ, "older.py")), "unused-setting", "warn", "'older.py'", "with reward.py")
    config = migrate_legacy_reward_impl(rig.config(*named(NOT_READ)))
    untouched(lambda: type(reward.load_reward_manager(config, proof.tokenizer())))


def loading(*overrides, **columns):
    def action():
        rows = rig.parquet([{"prompt": proof.chat("Wind?"), **columns}] * 2)
        trainer = object.__new__(RayPPOTrainer)
        files = (f"data.train_files={rows}", f"data.val_files={rows}", "data.train_batch_size=2")
        trainer.config = rig.config(*files, "data.dataloader_num_workers=0", *overrides)
        trainer.tokenizer, trainer.processor = proof.tokenizer(), None
        trainer._create_dataloader(None, None, None, None)
        return len(trainer.train_dataset)

    return action


@WITH_A_CLIENT
def test_tools_that_no_agent_can_call():
    prove(loading(*WITH_TOOLS), "unused-setting", "warn", "function_tool_path", "default_agent_loop=tool_agent")
    prove(loading(*WITH_TOOLS, agent_name="single_turn_agent"), "unused-setting", "warn", "give the rows")
    untouched(loading(*WITH_TOOLS, f"{ROLLOUT}.agent.default_agent_loop=tool_agent"))
    untouched(loading(*WITH_TOOLS, agent_name="tool_agent"))
    untouched(loading(*WITH_TOOLS, agent_name="one_of_the_users"))


def first_batch(gap, *overrides, step=1):
    class Trainer(RayPPOTrainer):
        def fit(self):
            batch = rig.rollouts([0.0, 1.0] * 8, "ab" * 8)
            batch.batch["ref_log_prob"] = batch.batch["old_log_probs"] + gap
            return rig.advantages(batch)

    def action():
        trainer = object.__new__(Trainer)
        trainer.config, trainer.global_steps = rig.config(*overrides), step
        return trainer.fit()

    return action


def test_a_reference_that_differs_before_any_update():
    prove(first_batch(0.5), "reference-mismatch", "warn", "0.15 nats", "run in different ways")
    untouched(first_batch(0.02))
    untouched(first_batch(0.5, step=7))
    untouched(first_batch(0.5, "++actor_rollout_ref.ref.model.path=another"))


@WITH_A_CLIENT
@pytest.mark.processes
@pytest.mark.long_tail
def test_the_whole_command_with_an_agent_and_an_unused_scorer():
    loops = Path(tempfile.mkdtemp(dir=proof.SCRATCH.name), "loops.yaml")
    loops.write_text(f"- {{name: search, _target_: {agents.__name__}.ForgetsTheMask}}\n")
    settings = {
        f"{ROLLOUT}.agent.agent_loop_config_path": loops,
        f"{ROLLOUT}.agent.default_agent_loop": "search",
        "data.max_response_length": 48,
        "custom_reward_function.path": "older.py",
        "trainer.val_before_train": False,
    }
    job = command.run(["none"], guarded=True, settings=settings)
    assert job.done.returncode == 0 and job.result[1]["actor/grad_norm"] > 0, job.output
    assert sorted(job.rules) == ["policy-mismatch", "unsampled-token", "unused-setting"]
    assert job.findings("policy-mismatch")[0]["explained_by"] == "unsampled-token"
    assert "weight sync" not in job.output and "dataset row" in job.messages("unsampled-token")[0]


@WITH_A_CLIENT
@pytest.mark.processes
@pytest.mark.long_tail
def test_check_shows_the_first_rewards_and_tools_that_are_out_of_reach():
    settings = dict(each.split("=") for each in WITH_TOOLS) | {"trainer.val_before_train": False}
    _, outcome, _ = command.checked(["0 everywhere"], settings | {"data.max_prompt_length": 512})
    assert [each["rule"] for each in outcome["findings"]] == ["unused-setting"]
    assert outcome["scores"]["functions"]["reward"] == {"lowest": 0, "mean": 0, "highest": 0}
    assert len(outcome["scores"]["responses"]) == 4
