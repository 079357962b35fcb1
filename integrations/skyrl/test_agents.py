"""The tokens that carry loss are those that the engine has sampled, whichever generator puts them together."""

import pytest

from integrations import proof
from integrations.proof import needs, prove, untouched
from integrations.skyrl import rig, test_dialogues, workers
from integrations.skyrl.rig import LEGACY, training
from integrations.skyrl.test_dialogues import SEVERAL_TURNS, STEP_WISE
from integrations.skyrl.test_steps import WITH_DISPATCH

REGULAR = {"algorithm__policy_loss_type": "regular"}
TWO_TURNS = test_dialogues.settings_for("TwoTurns", SEVERAL_TURNS)


@pytest.mark.parametrize(
    "settings",
    [{}, {"generator__use_conversation_multi_turn": False}, *[STEP_WISE] * (not LEGACY)],
    ids=lambda settings: "".join(settings) or "as it comes",
)
def test_skyrls_own_generator(settings):
    untouched(training(TWO_TURNS | settings))


def test_the_eos_that_is_added_after_a_stop_string():
    action = training(
        TWO_TURNS | {"generator__sampling_params__stop": ["b"]},
        reply=lambda _: (proof.tokenizer().encode("ab"), "stop"),
    )
    assert (untouched(action)[0]["sequences"] == proof.tokenizer().eos_token_id).any()


def all_ones(output):
    output["loss_masks"] = [[1] * len(each) for each in output["loss_masks"]]


def test_observations_under_the_loss():
    phrases = ("4 of 4 rollouts", "after turn 1", "dataset rows", "loss_masks")
    assert prove(training(TWO_TURNS, edit=all_ones), "unsampled-token", "warn", *phrases).messages == [
        "unsampled-token"
    ]


def test_a_generator_that_encodes_the_text_again():
    words = proof.tokenizer()

    def by_text(output):
        output["response_ids"] = [words.encode(words.decode(ids)) for ids in output["response_ids"]]
        output["loss_masks"] = [[1] * len(ids) for ids in output["response_ids"]]
        output.update(rollout_logprobs=None, rewards=[float(row % 2) for row in range(len(output["rewards"]))])

    def reply(_):
        return [*words.convert_tokens_to_ids(list("there")), words.eos_token_id], "stop"

    prove(training(reply=reply, edit=by_text), "unsampled-token", "warn", "in turn 1", "in other tokens")


@needs(rig.VERSION >= (0, 2), "fully async trainer that runs here")
def test_the_fully_async_trainer():
    options = rig.fully_async(**TWO_TURNS)

    def shift(output):
        output["rollout_logprobs"] = [[0.0, *each[:-1]] for each in output["rollout_logprobs"]]

    run = proof.guarded(training(**options, edit=shift))
    assert set(run.rules) == {"unsampled-token"} and "another log-prob" in run.findings[0].message


@WITH_DISPATCH
def test_the_mask_is_named_instead_of_the_weight_sync():
    shown = prove(
        workers.training(2, settings=TWO_TURNS | REGULAR, edit=lambda: all_ones),
        "policy-mismatch",
        "warn",
        "loss_masks",
    )
    assert shown.messages == ["unsampled-token"]


@WITH_DISPATCH
def test_a_reference_that_differs_before_any_update(monkeypatch):
    forward = rig.TRAINER.RayPPOTrainer.fwd_logprobs_values_reward

    def with_another_reference(trainer, batch):
        batch = forward(trainer, batch)
        batch["base_action_log_probs"] = batch["base_action_log_probs"] - 1.0
        return batch

    monkeypatch.setattr(rig.TRAINER.RayPPOTrainer, "fwd_logprobs_values_reward", with_another_reference)
    prove(workers.training(2, settings=REGULAR), "reference-mismatch", "warn", "0.37 nats")
    prove(workers.training(2, kl=0.37), "reference-mismatch", "warn", "0.37 nats")
    untouched(workers.training(2, settings={"ref__model__path": "another"}, kl=0.37))
