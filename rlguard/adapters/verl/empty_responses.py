"""Finds responses with no tokens."""

from typing import Any

from rlguard.adapters.datasets import _sources
from rlguard.adapters.verl import _rollouts, _trainer
from rlguard.adapters.verl._names import ROLLOUT
from rlguard.patch.guard import ATTEMPT, Call, HookBody, Target, guard
from rlguard.rules.rewards import empty_response

RULES = [empty_response.RULE]


@guard(
    "verl.trainer.ppo.ray_trainer:compute_advantage",
    rules=RULES,
    reads=["data"],
    run_of=_trainer.of,
    source=_rollouts.in_data,
)
def before_advantages(call: Call) -> HookBody:
    data = call["data"]
    rows = _empty_rows(data)
    yield ATTEMPT
    # Whitening needs two tokens in the batch.
    fatal = isinstance(call.error, ValueError) and len(rows) >= len(data) - 1
    yield empty_response.check(rows, len(data), fatal=fatal, source=ROLLOUT)


@guard(
    "verl.trainer.ppo.metric_utils:compute_data_metrics",
    "verl.trainer.ppo.metric_utils:compute_timing_metrics",
    rules=RULES,
    reads=["batch"],
    source=_rollouts.in_batch,
)
def in_metrics(call: Call) -> HookBody:
    yield ATTEMPT
    if call.error is not None and len(rows := _empty_rows(call["batch"])) == len(call["batch"]):
        yield empty_response.check(rows, len(rows), fatal=True, source=ROLLOUT)


def _unanswered(call: Call, _: int) -> dict[str, Any]:
    return _sources.rollout(getattr(_trainer.of(call), "tokenizer", None), call.instance.prompt_ids, [])


@guard(
    Target("verl.experimental.agent_loop.agent_loop:AgentLoopOutput.as_dict", "0.8"), rules=RULES, source=_unanswered
)
def unpadded_output(call: Call) -> HookBody:
    """The V1 trainer keeps responses unpadded, so the reward has no token to go on."""
    yield ATTEMPT
    if not call.instance.response_ids:
        if not isinstance(call.error, IndexError):
            yield empty_response.check([0], 1, fatal=False, source=ROLLOUT)
        elif _trainer.uses_queue(_trainer.config_above(call)):
            yield empty_response.single(ROLLOUT, fatal=False, effect="verl's rollout worker drops as a failed sample")
        else:
            yield empty_response.single(ROLLOUT)


@guard(
    Target("verl.experimental.agent_loop.agent_loop:AgentLoopWorker._postprocess", "0.7.1"),
    rules=RULES,
    reads=["inputs"],
    source=_rollouts.of_agent_loop,
)
def padded_outputs(call: Call) -> HookBody:
    """An empty response has no log-probs, so its row cannot be stacked with the others."""
    yield ATTEMPT
    outputs = call["inputs"]
    if call.error is not None and len({output.response_logprobs is None for output in outputs}) > 1:
        tokens = (output.attention_mask[:, output.prompt_ids.shape[-1] :] for output in outputs)
        rows = [row for row, mask in enumerate(tokens) if not mask.any()]
        yield empty_response.check(rows, len(outputs), fatal=True, source=ROLLOUT)


def _empty_rows(data: Any) -> list[int]:
    """Go by the attention mask, as the response mask also hides tool output and rejected samples."""
    batch = data.batch
    if batch is None or "attention_mask" not in batch or "responses" not in batch:
        return []
    attention, width = batch["attention_mask"], batch["responses"].shape[-1]
    if not width:
        return list(range(len(data)))
    firsts = attention.select(1, -width).tolist()
    if all(firsts):
        return []
    return [row for row, first in enumerate(firsts) if not first and not attention[row, -width:].any()]
