"""A search agent for GRPO's `rollout_func`, which takes two turns."""

import torch

PAGE = " the page says that it is in the north"


def searching(flaw="", tokens=6):
    """The `flaw` is "mask", "text" or none."""

    def rollout(prompts, trainer):
        words, output = trainer.processing_class, {"prompt_ids": [], "completion_ids": [], "env_mask": []}
        for prompt in prompts:
            asked, ids, mask = words.encode(prompt), [], []
            for page in (words.encode(PAGE), []):
                request = torch.tensor([asked + ids])
                options = {"do_sample": True, "max_new_tokens": tokens, "min_new_tokens": tokens}
                answer = trainer.model.generate(request, **options)[0, request.shape[1] :].tolist()
                answer = words.encode(words.decode(answer)) if flaw == "text" else answer
                ids, mask = ids + answer + page, mask + [1] * len(answer) + [int(flaw == "mask")] * len(page)
            for name, value in zip(output, (asked, ids, mask), strict=True):
                output[name].append(value)
        return output | {"logprobs": None}

    return rollout
