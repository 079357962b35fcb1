"""Gives the Rollouts and the first Tokens of ms-swift's GRPO."""

import functools
from collections.abc import Sequence
from typing import Any

from rlguard.adapters.torch import _advantages
from rlguard.adapters.torch._first_batches import IGNORED, MOST_ROWS, FirstBatches
from rlguard.adapters.transformers import _embeddings, _origin, _scores, _tools, _vocabulary
from rlguard.events import EarlyRollouts, Rollouts, Tokens
from rlguard.patch.guard import RUN, Call, HookBody, Target, guard, instance
from rlguard.rules.repairs import Edits, Remedy

_ADVANTAGES = Target("swift.rlhf_trainers.grpo_trainer:GRPOTrainer._compute_advantages", "4.6")
_LATER = (*_origin.LOSS, "_compute_advantages", "_postprocess_batch", "_generate_and_score_completions")
_NAMES = {
    "max_length": "--max_completion_length",
    "mask_truncated": "--overlong_filter",
    "sampling": "check --temperature, --top_k and --top_p",
    "samples": "--num_generations",
}


@guard(
    _ADVANTAGES,
    emits=[EarlyRollouts, Rollouts],
    reads=["samples", "rewards_per_func", "batch_encoded_inputs"],
    run_of=instance,
)
def rewards(call: Call) -> HookBody:
    """The rewards are those of all ranks, so every rank makes the same repair."""
    trainer, by_function = call.instance, call["rewards_per_func"]
    if trainer.dynamic_num_samples:
        reason = "its rollouts take several turns with a row for each, so only all ranks together know the groups"
        call.run.coverage.cannot_watch(type(trainer), reason, "rewards", is_usual=True)
        return
    if not by_function.shape[1]:  # it learns from a teacher alone
        return
    training, fields = trainer.model.training, _fields(trainer, call["samples"], by_function)
    has_teacher = any(each["grpo_batch"].teacher_per_token_logps is not None for each in call["batch_encoded_inputs"])
    fields["other_signal"] = has_teacher or trainer.chord_sft_iterator is not None

    def leave_out(rows: Sequence[int]) -> Edits:
        """ms-swift counts a row without a score as 0, so a whole group of them is tied."""
        return call.with_arguments(rewards_per_func=_scores.unscored(by_function, rows))

    early = EarlyRollouts(**fields, training=training, held_back=lambda: _why_zeros_would_count(trainer))
    call.emit(early, {Remedy.LEAVE_OUT: leave_out})
    yield RUN
    if training:
        advantages = call.result
        zero = {Remedy.ZERO: lambda rows: call.with_result(_advantages.zeroed(advantages, rows))}
        fields |= _scores.for_dead_rewards(trainer, by_function.shape[1])
        event = Rollouts(**fields, advantages=advantages.tolist, in_order=lambda: _scores.is_in_order(trainer))
        call.run.past.see_responses(event)
        call.emit(event, zero)


@guard(_ADVANTAGES, emits=[Tokens], reads=["samples"], run_of=instance)
def first_rollouts(call: Call) -> None:
    trainer, first = call.instance, FirstBatches.kept_in(call.memory(call.instance))
    if first.done or not trainer.model.training:
        return
    rows = [sample.encoded for sample in call["samples"][:MOST_ROWS]]
    config = getattr(_embeddings.innermost(trainer.model), "generation_config", None)
    event = Tokens(
        **_vocabulary.fields(trainer.processing_class, config),
        step=trainer.state.global_step + 1,
        ids=[list(row["input_ids"]) for row in rows],
        loss_mask=[[label != IGNORED for label in row["labels"]] for row in rows],
        teaches="rollouts",
        last=first.count(len(rows)),
        names=_tools.of(trainer).names,
    )
    call.emit(event)


def _fields(trainer: Any, samples: Sequence[Any], by_function: Any) -> dict[str, Any]:
    training, size = trainer.model.training, len(by_function)
    group = trainer.num_generations if training else trainer.num_generations_eval
    ranks, before = trainer.accelerator.num_processes, trainer.accelerator.process_index * len(samples)

    def among_all_rows(local: Sequence[Any]) -> list[Any]:
        return [None] * before + list(local) + [None] * (size - before - len(local))

    responses = [_response(sample.response_token_ids) for sample in samples]
    is_scaled = trainer.scale_rewards in ("group", "batch")
    return _scores.fields(trainer, by_function.tolist(), trainer.reward_weights.tolist()) | {
        "step": trainer.state.global_step + training,
        "groups": [row // group for row in range(size)],
        "ranks": [row * ranks // size for row in range(size)] if ranks > 1 else None,
        "lengths": lambda: among_all_rows([len(each) for each in responses]),
        "ids": lambda: among_all_rows(responses),
        "prompt_ids": lambda: among_all_rows([_prompt(sample.encoded) for sample in samples]),
        "stop_reasons": lambda: among_all_rows([sample.finish_reason for sample in samples]) if ranks == 1 else None,
        "tokenizer": trainer.processing_class,
        "baseline": "group" if trainer.scale_rewards != "gdpo" else "other",
        "scales_each_function": trainer.scale_rewards == "gdpo",
        "kl_in_reward": bool(trainer.kl_in_reward and trainer.beta),
        "all_masked": lambda: ranks == 1 and trainer.overlong_filter and all(each.is_truncated for each in samples),
        "names": _NAMES | ({"no_scaling": "--scale_rewards none"} if is_scaled else {}),
        "users_code": functools.partial(_origin.users_code, trainer, *_LATER),
    }


def _response(ids: Sequence[Any]) -> list[int]:
    """An engine gives the ids, and a scheduler of several turns gives a list of them for each turn."""
    return [each for part in ids for each in (part if isinstance(part, list) else [part])]


def _prompt(encoded: Any) -> list[int]:
    labels = encoded["labels"]
    return list(encoded["input_ids"][: next((at for at, label in enumerate(labels) if label != IGNORED), len(labels))])


def _why_zeros_would_count(trainer: Any) -> str:
    if trainer.scale_rewards not in ("group", "none"):
        return f"--scale_rewards {trainer.scale_rewards} lets one group's rewards move the others' advantages"
    return "--kl_in_reward would still give those groups advantages" if trainer.kl_in_reward and trainer.beta else ""
