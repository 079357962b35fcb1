"""Prompts that passed the length filter, and that the environment then makes too long."""

from rlguard.adapters.skyrl import _prompts
from rlguard.adapters.skyrl._layout import AGENT_LOOP, asserts_whole_batches, both
from rlguard.patch.call import Call
from rlguard.patch.guard import ATTEMPT, RUN, HookBody, guard, instance
from rlguard.rules.data import malformed_row

_TRAIN = "training set"


@guard(
    *AGENT_LOOP,
    rules=[malformed_row.RULE],
    reads=["prompt", "max_input_length", "trajectory_id"],
    local_names=["initial_prompt_length"],
    run_of=instance,
    source=lambda call, _: {"source_row": _find(call)[0], "prompt": call["prompt"]},
)
def agent_loop(call: Call) -> HookBody:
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


@agent_loop.also(*both("trainer:RayPPOTrainer.train"), subclasses=True)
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
