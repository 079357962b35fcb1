"""In vLLM's place: one engine that samples from the model. In NCCL's place: a folder that brings it the weights."""

import hashlib
import itertools
import os
import zlib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

FOLDER = "RLGUARD_TEST_WEIGHTS"
"""The variable that names that folder."""
_SCORES = {}
"""The next token's log-probs, by weights and context. Most runs in one process ask for the same ones."""


def _parcel(number):
    return Path(os.environ[FOLDER], f"weight-{number}.pt")


class WeightSender:
    def __init__(self, group, device):
        self._numbers = itertools.count()

    def broadcast(self, tensor, src, stream):
        import torch

        torch.save(tensor.clone(), _parcel(next(self._numbers)))


class _Sampler:
    """A prompt gets the same answers in every run. Its answers start with the digits 0 to 7 in turn."""

    def __init__(self, model, **_):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        with torch.random.fork_rng():
            self._model = AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)
        self._digits = AutoTokenizer.from_pretrained(model).convert_tokens_to_ids(list("01234567"))
        self._asked, self._announced, self._numbers = Counter(), [], itertools.count()
        self._known = None

    def announce(self, method, args):
        if method == "update_weight":
            self._announced.append(args[0])

    def sample(self, prompt, settings):
        import torch

        while self._announced:
            self._model.get_parameter(self._announced.pop(0)).copy_(torch.load(_parcel(next(self._numbers))))
            self._known = None
        ids = list(prompt["prompt_token_ids"])
        turn = self._asked[tuple(ids)]
        self._asked[tuple(ids)] += 1
        seed = zlib.crc32(f"{ids} {turn}".encode())
        draws, wanted, answer, log_probs = torch.Generator().manual_seed(seed), 3 + seed % 3, [], []
        while len(answer) < min(wanted, settings.max_tokens):
            scores = self._scores(tuple(ids + answer))
            noise = torch.empty_like(scores).exponential_(generator=draws)  # multinomial would raise on NaN weights
            answer.append(int((scores.exp() / noise).argmax()) if answer else self._digits[turn % 8])
            log_probs.append({answer[-1]: SimpleNamespace(logprob=float(scores[answer[-1]]))})
        output = SimpleNamespace(
            token_ids=answer,
            text=" ".join(map(str, answer)),
            logprobs=log_probs if settings.logprobs else None,
            finish_reason="stop" if len(answer) == wanted else "length",
        )
        return SimpleNamespace(prompt_token_ids=ids, outputs=[output])

    def _scores(self, context):
        import torch

        if self._known is None:
            weights = b"".join(each.float().numpy().tobytes() for each in self._model.parameters())
            self._known = _SCORES.setdefault(hashlib.sha256(weights).digest(), {})
        if context not in self._known:
            self._known[context] = self._model(torch.tensor([context])).logits[0, -1].float().log_softmax(-1)
        return self._known[context]


class BatchEngine(_Sampler):
    collective_rpc = _Sampler.announce

    def generate(self, prompts, sampling_params):
        return [self.sample(prompt, sampling_params) for prompt in prompts]


class AsyncEngine(_Sampler):
    output_processor = SimpleNamespace(get_num_unfinished_requests=lambda: 0)

    @classmethod
    def from_engine_args(cls, settings):
        return cls(settings.model)

    async def is_sleeping(self):
        return False

    async def collective_rpc(self, method, args):
        self.announce(method, args)

    async def generate(self, prompt, settings, request_id):
        yield self.sample(prompt, settings)
