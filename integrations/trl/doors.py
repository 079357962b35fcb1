"""A task that a tiny model really learns with GRPO, within seconds: to answer " left"."""

import functools
import tempfile

import torch
import transformers

from integrations import proof
from integrations.trl import rig

_ANSWERS = (" left", " left", " right", " over over", " over over over")


def right(completions, **_):
    return [float(text == " left") for text in completions]


def wordy(completions, **_):
    return [0.6 * text.count(" over") for text in completions]


@functools.cache
def _warm_weights():
    model, words = rig.load(), proof.tokenizer()
    texts = [row["prompt"] + answer + words.eos_token for row in rig.PROMPTS for answer in _ANSWERS]
    batch = words(texts, padding=True, return_tensors="pt")
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9)
    for _ in range(120):
        optimizer.zero_grad()
        model(**batch, labels=batch.input_ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.state_dict()


def warm_model():
    """It is right in two of five answers."""
    model = rig.load()
    model.load_state_dict(_warm_weights())
    return model


class WrongSchedule(transformers.TrainerCallback):
    def __init__(self, from_step):
        self.from_step = from_step

    def on_step_begin(self, args, state, control, optimizer, **_):
        if state.global_step + 1 >= self.from_step:
            for group in optimizer.param_groups:
                group["lr"] = 300 * args.learning_rate


def trainer(*rewards, name="GRPO", falls_at=None, **settings):
    _warm_weights()
    given = {"reward_funcs": list(rewards), "callbacks": [WrongSchedule(falls_at)] if falls_at else []}
    defaults = {"per_device_train_batch_size": 16, "num_generations": 4, "max_completion_length": 6}
    defaults |= {"learning_rate": 2e-3, "beta": 0.0, "output_dir": tempfile.mkdtemp(dir=proof.SCRATCH.name)}
    built = rig.build(name, rig.PROMPTS, given=given, model=warm_model, **defaults | settings)
    built.remove_callback(transformers.PrinterCallback)
    return built
