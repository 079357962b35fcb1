"""Stand-ins for what needs a GPU: the inference engine and the workers behind the trainer."""

import asyncio
from types import SimpleNamespace

import torch

from integrations import proof


class Engine:
    """`reply` maps the number of a rollout to its tokens and its stop reason."""

    def __init__(self, reply):
        self.reply = reply
        self.rollouts, self.log_prob = 0, -1.0

    async def generate(self, request, **_):
        first = self.rollouts
        self.rollouts += len(request.get("prompt_token_ids") or request.get("prompts") or [])
        replies = [self.reply(number) for number in range(first, self.rollouts)]
        return {
            "responses": [proof.tokenizer().decode(ids) for ids, _ in replies],
            "response_ids": [list(ids) for ids, _ in replies],
            "response_logprobs": [[self.log_prob] * len(ids) for ids, _ in replies],
            "stop_reasons": [reason for _, reason in replies],
        }

    async def sleep(self, *args, **kwargs):
        pass

    wake_up = finish_session = pause_generation = resume_generation = sleep


def workers(dp_size):
    return SimpleNamespace(
        actor_infos=[SimpleNamespace(rank=SimpleNamespace(dp_size=dp_size))],
        get_dp_size=lambda: dp_size,
        async_run_ray_method=lambda *args, **kwargs: [],
        async_run_method=lambda *args, **kwargs: asyncio.sleep(0),
    )


def _log_probs(batch):
    return torch.full((len(batch["sequences"]), batch.metadata["response_length"]), -1.0)


def connect(trainer, module, batches):
    """Every batch that would reach the policy's optimizer is appended to `batches`."""

    def train(batch):
        batches.append({key: batch[key] for key in ("sequences", "loss_mask", "advantages", "returns")})
        return {}

    trainer.train_critic_and_policy = train
    if not hasattr(module, "WorkerDispatch"):

        def forward(batch):
            batch["base_action_log_probs"] = batch["action_log_probs"] = _log_probs(batch)
            batch["values"] = _log_probs(batch) if trainer.critic_model else None
            return batch

        module.ray = SimpleNamespace(get=lambda handles: handles)
        trainer.fwd_logprobs_values_reward = forward
        return

    class Dispatch(module.WorkerDispatch):
        def forward(self, model, batch, **_):
            if not hasattr(module, "loss_fn_outputs_to_tensor"):
                return {"output": _log_probs(batch)}
            return SimpleNamespace(
                loss_fn_outputs=[{"logprobs": row, "values": row} for row in _log_probs(batch).tolist()]
            )

        def stage_data(self, model, batch, boundaries):
            shards = self._actor_groups[model].get_dp_size()
            return [
                module.pad_training_input_batch(batch[start:end], (start - end) % shards) for start, end in boundaries
            ]

        def get_timing_metrics(self):
            return {}

        def empty_cache(self, *args, **kwargs):
            pass

        forward_from_staged = forward
        init_weight_sync_state = finalize_pending_saves = empty_cache
        save_weights_for_sampler = Engine.sleep

    trainer.dispatch = Dispatch(trainer.cfg, trainer.policy_model, trainer.critic_model, trainer.ref_model)
