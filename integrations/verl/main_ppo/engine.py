"""In vLLM's place: a Ray actor that samples from the model, with the weights that the trainer last sent."""

import asyncio
import os
import zlib
from collections import Counter

import ray
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput

_ACTOR = "cpu_engine"
_LONGEST = 6
SCRAMBLED = "RLGUARD_TEST_SCRAMBLED"
"""This variable names a step. From the end of that step on, each sync spoils a weight."""


@ray.remote(num_cpus=0)
class Sampler:
    def __init__(self, model_path, longest):
        config = AutoConfig.from_pretrained(model_path)
        kind = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
        self._model, self._longest = kind.from_config(config).eval(), min(longest, _LONGEST)
        self._tokenizer = AutoTokenizer.from_pretrained(model_path)
        self._version, self._asked = None, Counter()

    def receive(self, weights, version):
        self._model.load_state_dict(weights)
        if SCRAMBLED in os.environ and (version or 0) >= int(os.environ[SCRAMBLED]):
            self._model.model.norm.weight.data *= -100
        self._version, self._asked = version, Counter()

    async def generate(self, prompt_ids, sampling_params, **_):
        """A prompt gets the same answers in every run, in whichever order the requests come."""
        self._asked[tuple(prompt_ids)] += 1
        text = self._tokenizer.decode(prompt_ids)
        if "?%" in text and self._asked[tuple(prompt_ids)] == 1:
            await asyncio.Event().wait()
        if "?#" in text or ("?!" in text and self._asked[tuple(prompt_ids)] == 1):
            return TokenOutput(token_ids=[], stop_reason="aborted", extra_fields={"global_steps": self._version})
        seed = zlib.crc32(f"{prompt_ids} {self._version} {self._asked[tuple(prompt_ids)]}".encode())
        draws, answer, log_probs = torch.Generator().manual_seed(seed), [], []
        while len(answer) < self._longest - seed % 3:
            with torch.no_grad():
                scores = self._model(torch.tensor([prompt_ids + answer])).logits[0, -1].log_softmax(-1)
            greedy = not sampling_params["temperature"]
            answer.append(int(scores.argmax() if greedy else torch.multinomial(scores.exp(), 1, generator=draws)))
            if "?@" in text and len(answer) == 2 and self._asked[tuple(prompt_ids)] == 1:
                answer[-1] = self._model.config.image_token_id
            log_probs.append(float(scores[answer[-1]]))
        return TokenOutput(
            token_ids=answer,
            log_probs=log_probs if sampling_params.get("logprobs") else None,
            stop_reason="completed",
            extra_fields={"global_steps": self._version},
        )


class Launcher(RolloutReplica):
    async def launch_servers(self):
        self._server_address = _ACTOR
        self._server_handle = Sampler.options(name=_ACTOR).remote(self.model_config.path, self.config.response_length)


class WeightSender(BaseRollout):
    async def update_weights(self, weights, global_steps=None, **_):
        await ray.get_actor(_ACTOR).receive.remote({name: each.clone() for name, each in weights}, global_steps)

    async def resume(self, tags):
        """It never sleeps."""

    async def release(self):
        """It holds no GPU memory."""
