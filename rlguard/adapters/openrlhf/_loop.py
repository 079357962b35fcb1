"""Names the places in OpenRLHF's RL loop that several guards need."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _sources
from rlguard.adapters.openrlhf._flags import flag, value
from rlguard.patch.call import Call
from rlguard.patch.targets import Target

MAKER = "openrlhf.trainer.ppo_utils.experience_maker:RemoteExperienceMaker"
MAKE_BATCH = Target(f"{MAKER}.make_experience_batch", "0.8.11")
MAKE_LOADER = "openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy.setup_dataloader"
GENERATOR = "openrlhf.trainer.ppo_utils.samples_generator"
READ_RESPONSE = Target(f"{GENERATOR}:SamplesGenerator._process_response_into_experience", "0.9.9")
EVAL_METRICS = Target("openrlhf.trainer.ppo_trainer:compute_eval_metrics", "0.9.10")


def is_prompt_set(call: Call) -> bool:
    """Return whether MAKE_LOADER has got RL's prompts. Batch inference loads prompts too, but has no engines."""
    prompts = any(cls.__name__ == "PromptDataset" for cls in type(call["replay_buffer"]).__mro__)
    return prompts and value(getattr(call.instance, "args", None), "vllm.num_engines") is not None


def own_maker(call: Call) -> str:
    """Return a method of the user's that gets the samples after MAKE_BATCH, or ''."""
    methods = ("split_rollout_samples", "make_experience", "compute_advantages_and_returns")
    return _callers.first_override(call.instance, methods, "openrlhf")


def has_kl_in_reward(maker: Any) -> bool:
    return maker.initial_model_group is not None and not value(maker.strategy.args, "algo.kl.use_loss")


def reward_source(args: Any) -> str:
    if value(args, "train.agent_func_path"):
        return f"the agent ({flag('train.agent_func_path')})"
    if urls := value(args, "reward.remote_url"):
        return f"the reward {'function' if urls[0].endswith('.py') else 'server'} ({flag('reward.remote_url')})"
    return "the reward model"


def step(call: Call) -> int | None:
    """Up to 0.8, `fit` counts from 1. Later, `train_step` is given the number of the step before."""
    for frame in call.callers():
        name, offset = {"train_step": ("global_step", 1), "fit": ("steps", 0)}.get(frame.f_code.co_name, ("", 0))
        if name and type(number := frame.f_locals.get(name)) is int:
            return number + offset
    return None


def prompt_set(call: Call) -> Any:
    """Return the dataset of prompts, or None unless the trainer's process holds it."""
    loaders = (getattr(frame.f_locals.get("self"), "prompts_dataloader", None) for frame in call.callers())
    return next((loader.dataset for loader in loaders if loader is not None), None)


def source_rows(call: Call, prompts: Sequence[str]) -> list[int | None] | None:
    return rows_in(prompt_set(call), prompts)


def rows_in(dataset: Any, prompts: Sequence[str]) -> list[int | None] | None:
    """A prompt's row is known where no other row has the same prompt."""
    if dataset is None or not prompts or not all(isinstance(prompt, str) for prompt in prompts):
        return None
    wanted, rows = set(prompts), defaultdict(list)
    for row, prompt in enumerate(getattr(dataset, "prompts", ())):
        if isinstance(prompt, str) and prompt in wanted:
            rows[prompt].append(row)
    return [rows[prompt][0] if len(rows[prompt]) == 1 else None for prompt in prompts]


def prompt_ids(part: Any) -> list[list[int]]:
    """Return what comes before each row's first action. The action mask ends where the sequence does."""
    before_mask, prompts = part.sequences.shape[-1] - part.action_mask.shape[-1], []
    for ids, attention, actions in zip(part.sequences, part.attention_mask, part.action_mask, strict=True):
        end = before_mask + next(iter(actions.nonzero().flatten().tolist()), len(actions))
        prompts.append(ids[:end][attention[:end].bool()].tolist())
    return prompts


def sample(call: Call, row: int) -> dict[str, Any]:
    """Return one of the rows that MAKE_BATCH has got, for the evidence."""
    part, at = [(part, at) for part in call["rollout_samples"] for at in range(len(part.sequences))][row]
    response = part.sequences[at, -part.action_mask.shape[-1] :][part.action_mask[at].bool()]
    (source,) = source_rows(call, part.prompts[at : at + 1]) or [None]
    return _sources.rollout(call.instance.tokenizer, prompt_ids(part)[at], response, step=step(call), source_row=source)
