"""An executor of the user's own. It gives a failed reward a value, and a label can make it return no action."""

from openrlhf.utils.agent import SingleTurnAgentExecutor

from integrations.openrlhf.ppo_ray import reward


class AgentExecutor(SingleTurnAgentExecutor):
    def __init__(self):
        super().__init__(reward.__file__)

    async def execute(self, prompt, label, hf_tokenizer, **request):
        output = await super().execute(prompt=prompt, label=label, hf_tokenizer=hf_tokenizer, **request)
        if label == "raise" and output["reward"] is None:
            output.update(reward=0.0, scores=0.0, extra_logs={"accuracy": 0.25})
        start = output["action_ranges"][0][0]
        if label == "empty all" or (
            label == "empty" and hf_tokenizer.decode(output["observation_tokens"][start]) in "15"
        ):
            output.update(observation_tokens=output["observation_tokens"][:start], action_ranges=[])
        return output
