"""Checks what SkyRL's generator gives: its responses, its rewards, and episodes that it cannot finish."""

from typing import Any

from rlguard.adapters.datasets import _sources
from rlguard.adapters.skyrl import _prompts, _rewards
from rlguard.adapters.skyrl._layout import AGENT_LOOP, ENGINE, REWARD_SOURCE, asserts_whole_batches, both
from rlguard.adapters.torch import _padding
from rlguard.patch.guard import ATTEMPT, RUN, Call, HookBody, guard, instance
from rlguard.rules.data import empty_batch, malformed_row
from rlguard.rules.rewards import empty_response, failed_rollout, malformed_reward

_GENERATOR = "generators.skyrl_gym_generator:SkyRLGymGenerator"
_TRAIN = "training set"


def _episode(call: Call, _: int) -> dict[str, Any]:
    last_turn = call.crash_locals().get("output_ids")
    return _sources.rollout(call.instance.tokenizer, None, last_turn) | {"prompt": call["prompt"]}


@guard(
    *AGENT_LOOP,
    rules=[empty_response.RULE, malformed_reward.RULE],
    local_names=["output_ids", "per_step_rewards"],
    run_of=instance,
    source=_episode,
)
def agent_loop(call: Call) -> HookBody:
    yield ATTEMPT
    if call.error is None or not call.crashed_in_own_code():
        return
    local = call.crash_locals()
    if isinstance(call.error, IndexError) and not len(local.get("output_ids", [0])):
        yield empty_response.single(ENGINE)
    elif isinstance(call.error, (AssertionError, TypeError, ValueError)):
        rewards = [reward for reward, _ in local.get("per_step_rewards", ())]
        yield next(filter(None, (malformed_reward.check_one(reward, REWARD_SOURCE) for reward in rewards)), None)


@guard(
    *both("generators.utils:get_rollout_metrics"),
    rules=[empty_batch.RULE, malformed_reward.RULE],
    reads=["responses", "rewards"],
)
def rollout_metrics(call: Call) -> HookBody:
    yield ATTEMPT
    if call.error is None:
        return
    if len(call["responses"]):
        yield malformed_reward.check_each(call["rewards"], REWARD_SOURCE, _rewards.is_valid)
    elif not any(frame.f_code.co_name == "handle_filter_sampling" for frame in call.callers()):
        yield _padding.no_rows(call)  # under that filter, it is the `resampling` rule's to repair


def _rollout(call: Call, row: int) -> dict[str, Any]:
    trainer, output = call.instance, call["generator_output"]
    prompt, response = output["prompt_token_ids"][row], output["response_ids"][row]
    return _sources.rollout(trainer.tokenizer, prompt, response, step=trainer.global_step)


@guard(
    *both("trainer:RayPPOTrainer.postprocess_generator_output"),
    rules=[malformed_reward.RULE, empty_response.RULE],
    reads=["generator_output"],
    run_of=instance,
    source=_rollout,
)
def postprocess(call: Call) -> HookBody:
    output = call["generator_output"]
    rewards, responses = output["rewards"], output["response_ids"]
    yield ATTEMPT
    if call.error is not None and not _rewards.totals(rewards):
        yield malformed_reward.check_each(rewards, REWARD_SOURCE, _rewards.is_valid)
    empty = [row for row, response in enumerate(responses) if not len(response)]
    fatal = isinstance(call.error, (IndexError, ValueError))
    yield empty_response.check(empty, len(responses), fatal=fatal, source=ENGINE)


@guard(*both(f"{_GENERATOR}.generate_batched"), rules=[failed_rollout.RULE], run_of=instance)
def one_turn(call: Call) -> HookBody:
    call.notes["done"] = []
    yield RUN
    done = call.notes["done"]
    if unfinished := done.count(False):
        yield failed_rollout.found(
            ["env.step returned done=False, and generator.batched=true takes no second turn"] * unfinished,
            len(done),
            "their episodes never end, and keep the first turn's reward",
            # With max_turns=1, one turn is what was asked for.
            fatal=unfinished == len(done) and call.instance.max_turns > 1,
            fix="set generator.batched=false" + (", or return done=True" if call.instance.max_turns == 1 else ""),
        )


@one_turn.also(*both(f"{_GENERATOR}._run_in_executor_if_available"), inner=True)
def environment_call(call: Call) -> HookBody:
    yield RUN
    if call.outer and isinstance(call.result, dict) and {"done", "reward"} <= call.result.keys():
        call.outer.notes["done"].append(bool(call.result["done"]))


@guard(
    *AGENT_LOOP,
    rules=[malformed_row.RULE],
    reads=["prompt", "max_input_length", "trajectory_id"],
    local_names=["initial_prompt_length"],
    run_of=instance,
    source=lambda call, _: {"source_row": _find(call)[0], "prompt": call["prompt"]},
)
def long_prompt(call: Call) -> HookBody:
    yield ATTEMPT
    limit = call["max_input_length"]
    tokens = call.crash_locals().get("initial_prompt_length", 0) if call.error is not None else None
    # A step-wise loop does not crash. It returns no step, and the prompt is missing from the batch.
    if (tokens or 0) > limit or getattr(call.result, "step_outputs", None) == []:
        row, where = _find(call)
        # With one turn, SkyRL insists that the two are equal, and derives the second from the first.
        setting = "trainer.max_prompt_length" if call.instance.max_turns == 1 else "generator.max_input_length"
        fatal = call.error is not None or (where == _TRAIN and asserts_whole_batches(call))
        yield malformed_row.prompt_too_long(row, where, tokens, setting, limit, fatal)


@long_prompt.also(*both("trainer:RayPPOTrainer.train"), subclasses=True)
def train(call: Call) -> HookBody:
    """Remember the trainer, because the generator does not know its datasets."""
    yield RUN


def _find(call: Call) -> tuple[int | None, str]:
    uid = str(getattr(call["trajectory_id"], "instance_id", ""))
    for label, name in ((_TRAIN, "train_dataset"), ("eval set", "eval_dataset")) if call.outer else ():
        dataset = getattr(call.outer and call.outer.instance, name, None)
        if _prompts.holds(dataset, uid, call["prompt"]) and (rows := _prompts.source_rows(dataset, [uid])):
            return rows[0], label
    return None, f"the prompt with the uid {uid[:40]}" if uid else ""
