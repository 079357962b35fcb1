"""Through train_rm, train_dpo and train_sft, to a saved model."""

from unittest import mock

import pytest

from integrations import checking, proof
from integrations.openrlhf.cpu_cli import training
from integrations.openrlhf.rig import LONG, VERSION, pair, pairs
from integrations.proof import Crash, chat, needs, prove, untouched

pytestmark = needs(VERSION >= (0, 8, 11), "--attn_implementation flag, which a CPU needs")

GOOD = [pair(f"Door {number}?") for number in range(100)]
CUT = pair(chosen=LONG + " left", rejected=LONG + " right")
ANSWERED = [{"input": f"Door {number}?", "output": " left"} for number in range(8)]
BIG = {"train__batch_size": 20, "train__micro_batch_size": 20}


@pytest.mark.parametrize(
    ("kind", "rows", "flags"),
    [("rm", GOOD, BIG), ("dpo", GOOD[:8], {}), ("sft", ANSWERED, {"data__output_key": "output"})],
)
def test_a_healthy_run_saves_the_same_weights(kind, rows, flags):
    assert untouched(training(kind, rows, **flags))


def test_collapsed_pairs_are_dropped_and_the_rest_train_as_if_alone():
    shown = prove(training("dpo", [CUT] * 4 + GOOD[:8]), "identical-pair", "fix", "4 of 12")
    assert proof.bits(shown.result) == proof.bits(training("dpo", GOOD[:8])()) != proof.bits(shown.bare)


@pytest.mark.long_tail
def test_a_reward_model_is_not_saved_when_every_pair_collapsed():
    action = training("rm", [CUT] * 100, **BIG)
    assert action()
    assert proof.guarded(action).result.error.rule == "empty-dataset"
    assert "rlguard dropped 100 identical pairs" in proof.guarded(action).findings[-1].message


def test_a_training_set_that_openrlhf_empties():
    shown = prove(training("dpo", [pair(LONG)] * 4), "empty-dataset", "raise", "OpenRLHF dropped 4 rows")
    assert isinstance(shown.bare, Crash)


def test_train_rm_on_under_100_rows():
    shown = prove(training("rm", GOOD[:8]), "empty-dataset", "fix", "1%")
    assert isinstance(shown.bare, Crash)
    assert all(weights.isfinite().all() for weights in shown.result.values())


@pytest.mark.parametrize(
    ("kind", "rows", "flags"), [("dpo", GOOD[:8], {}), ("sft", ANSWERED, {"data__output_key": "output"})]
)
def test_fewer_rows_than_a_batch(kind, rows, flags):
    shown = prove(training(kind, rows, train__batch_size=16, **flags), "zero-steps", "raise", "8 rows", "needs 16")
    assert isinstance(shown.bare, Crash)


def test_rlguards_own_drops_are_counted_when_too_few_remain():
    error = proof.guarded(training("dpo", [CUT] * 2 + GOOD[:2])).result.error
    assert error.rule == "zero-steps"
    assert "2 rows" in str(error) and "rlguard dropped 2 identical pairs" in str(error)


def interrupted(rows, folder):
    """Gives a run that leaves a checkpoint after its second step, and one that resumes from it."""
    first = training("dpo", rows, ckpt__save_steps=2, ckpt__path=folder)
    return first, training("dpo", rows, ckpt__load_enable=True, ckpt__path=folder)


def test_a_checkpoint_that_was_made_without_rlguard(tmp_path):
    first, resume = interrupted([CUT] * 4 + GOOD[:8], tmp_path)
    first()
    prove(resume, "identical-pair", "warn", "its checkpoint does not show", "identical-pair=fix")
    error = proof.guarded(
        training("dpo", [CUT] * 8 + GOOD[:4], ckpt__load_enable=True, ckpt__path=tmp_path), rules="identical-pair=fix"
    ).result.error
    assert error.rule == "zero-steps" and "step 2" in str(error) and "dropped 8" in str(error)


@pytest.mark.long_tail
def test_a_checkpoint_that_was_made_without_the_pairs(tmp_path):
    first, resume = interrupted([CUT] * 4 + GOOD[:12], tmp_path / "guarded")
    proof.guarded(first)
    first_alone, resume_alone = interrupted(GOOD[:12], tmp_path / "alone")
    first_alone()
    assert proof.bits(proof.guarded(resume).result) == proof.bits(resume_alone())
    assert "the checkpoint was made without 4 of these 16" in proof.guarded(resume, "warn").printed[-1]
    first()  # now the marker is that of another checkpoint
    prove(resume, "identical-pair", "warn", "its checkpoint does not show")


@pytest.mark.long_tail
def test_a_first_start_with_the_flag_that_resumes(tmp_path):
    prove(interrupted([CUT] * 4 + GOOD[:8], tmp_path)[1], "identical-pair", "fix")


@pytest.mark.parametrize("evals", [GOOD[:8] + [CUT] * 4, [CUT] * 4], ids=["some are cut", "all are cut"])
def test_an_eval_set_is_reported_and_keeps_its_metrics(tmp_path, evals):
    from openrlhf.utils.deepspeed import DeepspeedStrategy

    def action():
        real, metrics = DeepspeedStrategy.all_reduce, []

        def all_reduce(self, data, *args):
            metrics.extend([dict(data)] if isinstance(data, dict) and "eval_loss" in data else [])
            return real(self, data, *args)

        with mock.patch.object(DeepspeedStrategy, "all_reduce", all_reduce):
            flags = {"eval__dataset": checking.write_jsonl(tmp_path / "eval.jsonl", evals), "ds__zero_stage": 2}
            return training("rm", GOOD[:8], **flags)(), metrics

    shown = prove(action, "identical-pair", "warn", "eval set", f"4 of {len(evals)}")
    assert shown.bare[1] and shown.messages == ["identical-pair"]


def test_an_eval_set_that_shows_only_in_its_loader():
    from openrlhf.utils.deepspeed import DeepspeedStrategy

    def size(shuffle):
        dataset = pairs([CUT, *GOOD[:2]])
        with mock.patch("torch.distributed.is_initialized", bool):
            return len(object.__new__(DeepspeedStrategy).setup_dataloader(dataset, 1, False, shuffle))

    assert (proof.guarded(lambda: size(True)).result, proof.guarded(lambda: size(False)).result) == (2, 3)


def test_a_batch_below_the_micro_batch():
    shown = prove(training("dpo", GOOD[:8], train__batch_size=2), "zero-steps", "raise", "a multiple of 4")
    assert isinstance(shown.bare, Crash)


def test_sft_on_turns_with_the_role_gpt():
    rows = [{"input": [*chat("Hi"), {"role": "gpt", "content": "Hello"}]}] * 4
    action = training("sft", rows, data__apply_chat_template=True, data__multiturn=True, data__max_len=96)
    assert not isinstance(prove(action, "no-loss-tokens", "raise", "'gpt'").bare, Crash)


@pytest.mark.parametrize("kind", ["rm", "dpo", "sft"])
def test_check_counts_what_a_real_run_loses(kind, tmp_path, capfd):
    texts = ["Door?" + " on" * number for number in range(40)]
    rows = [
        {"input": text, "output": " left"} if kind == "sft" else pair(text, " on on left", " on on right")
        for text in texts
    ]
    rows += [] if kind == "sft" else [CUT]
    run = proof.guarded(training(kind, rows, **({"data__output_key": "output"} if kind == "sft" else {})))
    found = [finding for finding in run.findings if "affected" in finding.details and finding.rule != "cut-text"]
    result = checking.counts(capfd, checking.write_jsonl(tmp_path / "d.jsonl", rows), f"openrlhf-{kind}", 32)
    assert result["lost"] == {finding.rule: finding.details["affected"] for finding in found} != {}
    assert result["cut"] == sum(finding.details["affected"] for finding in run.findings if finding.rule == "cut-text")
    assert result["examples"] == {finding.rule: finding.details["rows"][:5] for finding in found}
