"""Healthy GRPO and RLOO runs that their owners have customised: the same bits and no word, in every mode."""

import contextlib
import functools
import math
import types

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, TrainerCallback

from integrations import proof
from integrations.proof import needs
from integrations.proof import untouched_in_every_mode as untouched
from integrations.trl import rig
from integrations.trl.rig import GROUP_TRAINERS, PROMPTS, VERSION, alternating, constant, returning

each_trainer = pytest.mark.parametrize("name", GROUP_TRAINERS)
PENALISED = [-math.inf, 1.0, 2.0, 3.0]
LONG_ENOUGH_FOR_NO_SIGNAL = 11


def run(name, functions, steps=2, adjust=lambda trainer: None, **options):
    def action():
        sizes = {"max_steps": steps, "per_device_train_batch_size": 4, "num_generations": 4}
        trainer = rig.build(name, PROMPTS, given={"reward_funcs": functions}, **sizes | options)
        adjust(trainer)
        return rig.finish(trainer)

    return action


def learns(action):
    result = untouched(action, allow=["dead-reward"], quiet=True)
    return result.moved and result.finite


def trainer_class(name):
    return rig.classes(name)[0]


@needs(VERSION >= (1, 0), "async reward functions")
@each_trainer
def test_an_async_reward_function(name):
    async def score(completions, **_):
        return alternating(completions)

    assert learns(run(name, [score, alternating]))


@needs(VERSION >= (1, 20), "async reward objects")
@each_trainer
def test_an_async_reward_object(name):
    class Judge:
        async def __call__(self, completions, **_):
            return alternating(completions)

    assert learns(run(name, Judge()))


@each_trainer
def test_a_reward_that_replaces_itself(name):
    def action():
        def hard(completions, **_):
            return alternating(completions)[::-1]

        def easy(completions, **_):
            trainer.reward_funcs[0] = hard
            return alternating(completions)

        trainer = rig.build(name, PROMPTS, given={"reward_funcs": [easy]}, max_steps=3)
        return rig.finish(trainer), trainer.reward_funcs == [hard]

    assert untouched(action)[1]


@each_trainer
def test_a_reward_object_is_called_as_often_and_stays_in_its_place(name):
    class Curriculum:
        __name__ = "curriculum"

        def __init__(self):
            self.seen = []

        def __call__(self, completions, **_):
            self.seen.append(self.trainer.reward_funcs[0] is self)
            return [len(self.seen) * reward + torch.rand(()).item() for reward in alternating(completions)]

    def action():
        reward = Curriculum()
        reward.trainer = rig.build(name, PROMPTS, given={"reward_funcs": reward})
        return rig.finish(reward.trainer), reward.seen

    assert untouched(action)[1] == [True, True]


def test_a_reward_model_beside_a_function_that_scores_some_rows():
    def action():
        judge = AutoModelForSequenceClassification.from_pretrained(proof.model_folder("SequenceClassification"))
        return run("GRPO", [judge, returning([None, 1.0, None, 0.0])])()

    proof.model_folder("SequenceClassification")
    assert learns(action)


def shaped(rewards):
    return rewards + torch.arange(len(rewards))[:, None] % 2


def clamped(rewards):
    return rewards.clamp(min=-5.0)


def as_subclass(name, method, change):
    class Own(trainer_class(name)):
        pass

    def override(self, *args, **kwargs):
        return change(getattr(super(Own, self), method)(*args, **kwargs))

    return {"cls": type("Outer", (Own,), {method: override})}


def as_mixin(name, method, change):
    class Mixin:
        pass

    setattr(Mixin, method, lambda self, *args, **kwargs: change(getattr(super(Mixin, self), method)(*args, **kwargs)))
    return {"cls": type("Own", (Mixin, trainer_class(name)), {})}


def as_patch_of_the_class(name, method, change):
    cls = type("Own", (trainer_class(name),), {})
    inherited = getattr(cls, method)
    setattr(cls, method, functools.wraps(inherited)(lambda *args, **kwargs: change(inherited(*args, **kwargs))))
    return {"cls": cls}


def as_patch_of_the_object(name, method, change):
    def adjust(trainer):
        inherited = getattr(trainer, method)
        setattr(trainer, method, types.MethodType(lambda _, *args: change(inherited(*args)), trainer))

    return {"adjust": adjust}


each_way = pytest.mark.parametrize("way", [as_subclass, as_mixin, as_patch_of_the_class, as_patch_of_the_object])


@each_way
@each_trainer
def test_infinite_rewards_that_the_owner_clamps(name, way):
    assert learns(run(name, returning(PENALISED), **way(name, "_calculate_rewards", clamped)))


@each_way
def test_tied_rewards_that_the_owner_shapes(way):
    assert learns(run("GRPO", constant, LONG_ENOUGH_FOR_NO_SIGNAL, **way("GRPO", "_calculate_rewards", shaped)))


@each_way
def test_advantages_that_the_owner_makes(way):
    def by_position(batch):
        return batch | {"advantages": torch.tensor([-1.0, 0.5, 0.25, 0.25])}

    own = way("GRPO", "_generate_and_score_completions", by_position)
    assert learns(run("GRPO", constant, LONG_ENOUGH_FOR_NO_SIGNAL, **own))
    # Only a subclass's own method shows rlguard the outcome. Otherwise it says, truly, that a reward is infinite.
    allow = [] if way is as_subclass else ["non-finite-reward"]
    assert untouched(run("GRPO", returning(PENALISED), 6, **own), allow=allow).finite


def test_a_loss_term_that_learns_without_rewards():
    class WithEntropyBonus(trainer_class("GRPO")):
        def compute_loss(self, model, inputs, *args, **kwargs):
            spread = model(input_ids=inputs["completion_ids"]).logits.std()
            return super().compute_loss(model, inputs, *args, **kwargs) - spread

    assert learns(run("GRPO", constant, LONG_ENOUGH_FOR_NO_SIGNAL, cls=WithEntropyBonus))


def test_a_subclass_that_samples_again_until_the_rewards_differ():
    class Dynamic(trainer_class("GRPO")):
        def _generate_and_score_completions(self, inputs):
            while not (batch := super()._generate_and_score_completions(inputs))["advantages"].any():
                pass
            return batch

    def action():
        calls = iter(range(1000))
        return run(
            "GRPO",
            lambda completions, **_: (constant if next(calls) % 12 < 11 else alternating)(completions),
            cls=Dynamic,
        )()

    assert learns(action)


def test_a_subclass_that_recovers_from_a_failed_scoring():
    class Forgiving(trainer_class("GRPO")):
        def _calculate_rewards(self, *args):
            with contextlib.suppress(TimeoutError):
                return super()._calculate_rewards(*args)
            return torch.tensor([[0.0], [1.0], [0.0], [0.0]])

    def judge(**_):
        raise TimeoutError

    assert learns(run("GRPO", judge, cls=Forgiving))


def test_weights_that_a_callback_changes_during_the_run():
    def adjust(trainer):
        class Anneal(TrainerCallback):
            def on_step_end(self, *args, **kwargs):
                trainer.reward_weights = torch.tensor([1.0, 1.0])

        trainer.add_callback(Anneal())

    functions = [constant, alternating]
    assert learns(run("GRPO", functions, LONG_ENOUGH_FOR_NO_SIGNAL, adjust, reward_weights=[1.0, 0.0]))


@each_trainer
def test_constant_rewards_in_evaluation_and_batches_that_are_used_twice(name):
    def score(completions, split, **_):
        return (alternating if split[0] == "train" else constant)(completions)

    def action():
        train, test = (Dataset.from_list([row | {"split": split} for row in PROMPTS]) for split in ("train", "test"))
        given = {"reward_funcs": score, "eval_dataset": test.select(range(6))}
        settings = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 2, "num_iterations": 2}
        return rig.finish(rig.build(name, train, given=given, **settings))

    assert learns(action)
