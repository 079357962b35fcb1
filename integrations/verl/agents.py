"""verl's real agent worker and client in this process, and agent loops as users write them."""

import asyncio
import re
from types import SimpleNamespace

from verl import DataProto
from verl.experimental.agent_loop import agent_loop
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, AgentLoopWorker
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput

from integrations import proof
from integrations.verl import rig

PAGE = "<info>the page says that it is in the north</info>"
_ROLLOUT = "actor_rollout_ref.rollout"


class Search(AgentLoopBase):
    """It takes two turns, with a page in between."""

    async def run(self, sampling_params, **row):
        prompt, ids, mask, log_probs = await self.ct_build_initial_tokens(list(row["raw_prompt"])), [], [], []
        for page in (self.tokenizer.encode(PAGE), []):
            answer = await self.server_manager.generate("", prompt_ids=prompt + ids, sampling_params=sampling_params)
            ids, mask = ids + answer.token_ids + page, mask + [1] * len(answer.token_ids) + [0] * len(page)
            log_probs += (answer.log_probs or []) + [0.0] * len(page)
        own = {"response_logprobs": log_probs if answer.log_probs else None, "extra_fields": answer.extra_fields}
        own["num_turns"] = 4
        return AgentLoopOutput(prompt_ids=prompt, response_ids=ids, response_mask=mask, metrics={}, **own)


class MasksByText(Search):
    """It finds the page in the decoded text, whose tokens are not the sampled ones."""

    async def run(self, sampling_params, **row):
        output = await super().run(sampling_params, **row)
        text = self.tokenizer.decode(output.response_ids)
        start, end = (len(self.tokenizer.encode(text[:at])) for at in re.search(re.escape(PAGE), text).span())
        output.response_mask = [int(not start <= at < end) for at in range(len(output.response_ids))]
        return output


class ForgetsTheMask(Search):
    async def run(self, sampling_params, **row):
        output = await super().run(sampling_params, **row)
        output.response_mask = [1] * len(output.response_ids)
        return output


class MendsTheMask(AgentLoopBase):
    """It runs another loop, and has the last word."""

    async def run(self, sampling_params, **row):
        inner = object.__new__(ForgetsTheMask)
        vars(inner).update(vars(self))
        output = await inner.run(sampling_params, **row)
        output.response_mask = [int(each != 0) for each in output.response_logprobs]
        return output


class AsksAnotherServer(AgentLoopBase):
    async def run(self, sampling_params, **row):
        return AgentLoopOutput(prompt_ids=[100], response_ids=[101], response_mask=[1], metrics={})


class Client(LLMServerClient):
    """`reply` stands in for the server, and maps a request's ids to the answer's."""

    def __init__(self, config, reply):
        async def generate(prompt_ids, **_):
            ids = reply(prompt_ids)
            return TokenOutput(token_ids=ids, log_probs=[-1 - each / 1000 for each in ids], stop_reason="completed")

        self.config, self._server = config, SimpleNamespace(generate=SimpleNamespace(remote=generate))

    async def _acquire_server(self, *_, **__):
        return "", self._server

    def _release_server(self, *_, **__):
        pass


def in_a_worker(loop, reply, *overrides, model=None, prompt=None, rows=2):
    """An action that gives the responses and their masks. The `loop` is a class of this module, or a name of verl's."""
    name = loop if isinstance(loop, str) else loop.__name__
    if not isinstance(loop, str):
        agent_loop.register(name)(loop)

    async def generate():
        sizes = ("data.max_prompt_length=400", "data.max_response_length=128", f"{_ROLLOUT}.name=vllm")
        config = rig.config(f"actor_rollout_ref.model.path={model or proof.model_folder()}", *sizes, *overrides)
        config.actor_rollout_ref.rollout.calculate_log_probs = True
        config.actor_rollout_ref.rollout.agent.default_agent_loop = name
        columns = {
            "raw_prompt": rig.cells([prompt() if prompt else proof.chat(f"Door {row}?") for row in range(rows)]),
            "extra_info": rig.cells([{"index": 40 + row} for row in range(rows)]),
        }
        batch = DataProto(non_tensor_batch=columns, meta_info={"global_steps": 3})
        output = await AgentLoopWorker(config, Client(config, reply)).generate_sequences(batch)
        return dict(output.batch.select("responses", "response_mask").items())

    return lambda: asyncio.run(generate())
