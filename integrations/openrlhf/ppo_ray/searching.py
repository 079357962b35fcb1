"""An agent of two turns. A row's label can make its executor put the page under the loss."""

import torch
from openrlhf.utils.agent import AgentInstanceBase, MultiTurnAgentExecutor


class Search(AgentInstanceBase):
    def __init__(self):
        self._turns = 0

    async def step(self, states):
        self._turns += 1
        reward, done = torch.tensor(float(states["action_text"][-1]) / 10), self._turns == 2
        return {"rewards": reward, "environment_feedback": "" if done else " it is in the north", "done": done}


class AgentExecutor(MultiTurnAgentExecutor):
    def __init__(self):
        super().__init__(Search)

    async def execute(self, label, **request):
        output = await super().execute(label=label, **request)
        if label == "one range":
            output["action_ranges"] = [(output["action_ranges"][0][0], output["action_ranges"][-1][1])]
        return output
