import math
import re

import dill
import pytest
from datasets import Dataset, IterableDataset

from integrations import checking, proof
from integrations.proof import needs, prove, untouched
from integrations.trl import rig
from integrations.trl.rig import LONG, ONE_EPOCH, PROMPTS, VERSION, pair, training

CUT = pair(chosen=LONG + " left", rejected=LONG + " right")
GOOD = [pair(), pair("Which door?")]
OLD_DPO_DEFAULTS = {"max_prompt_length": 512, "truncation_mode": "keep_end"}
FILTERING = ["Reward", *["SFT", "DPO", "KTO"] * (VERSION >= (1, 10)), *["CPO", "ORPO"] * (VERSION >= (1, 20))]


def test_collapsed_dpo_pairs_are_dropped_and_the_rest_train_as_if_alone():
    shown = prove(
        training("DPO", [CUT, GOOD[0], CUT, GOOD[1]], max_length=32, **ONE_EPOCH),
        "identical-pair",
        "fix",
        "2 of 4",
        "rows 0, 2",
    )
    assert shown.bare.rows == 4
    assert proof.bits(shown.result) == proof.bits(training("DPO", GOOD, max_length=32, **ONE_EPOCH)())


def test_a_set_of_collapsed_pairs_stops_the_run():
    shown = prove(
        training("DPO", [CUT] * 2, max_length=32), "identical-pair", "raise", rules={"identical-pair": "raise"}
    )
    assert shown.bare.losses == pytest.approx([math.log(2)] * 2, abs=1e-3)
    assert proof.guarded(training("DPO", [CUT] * 2, max_length=32)).result.error.rule == "empty-dataset"


def test_the_truncation_mode_is_followed():
    early = pair("Q:", " left" + LONG, " right" + LONG)
    settings = {"max_length": 32, "truncation_mode": "keep_end"}
    assert prove(training("DPO", [CUT, early, *GOOD], **settings), "identical-pair", "fix", "row 1\n").result.rows == 3
    untouched(training("DPO", [early, *GOOD], max_length=32), allow=["cut-text"])


def test_the_boundary_is_exact():
    trainer = rig.build("DPO", [CUT], max_length=None)
    row = trainer.train_dataset[0]
    ids = "ids" if "prompt_ids" in row else "input_ids"
    fork = len(row[f"prompt_{ids}"]) + len(row[f"chosen_{ids}"]) - 2
    untouched(training("DPO", [CUT, *GOOD], max_length=fork + 1), allow=["cut-text"])
    prove(training("DPO", [CUT, *GOOD], max_length=fork, **ONE_EPOCH), "identical-pair", "fix")


def test_duplicates_in_a_reward_set():
    same = {"chosen": "Go left", "rejected": "Go left"}
    rows = [same, {"chosen": "Go left", "rejected": "Go right"}, {"chosen": "Go up", "rejected": "Go down"}]
    assert prove(training("Reward", rows, **ONE_EPOCH), "identical-pair", "fix", "row 0").result.rows == 2


@pytest.mark.parametrize("name", ["DPO", "Reward", "CPO", "ORPO"])
def test_short_equal_answers_are_not_blamed_on_truncation(name):
    same = rig.row_for(name) | {"rejected": rig.row_for(name)["chosen"]}
    (finding,) = proof.guarded(training(name, [same, *[rig.row_for(name)] * 2], max_length=64)).findings
    assert "remove these duplicates" in finding.message
    assert "trunc" not in finding.message and "max_length" not in finding.message


def test_a_second_trainer_in_one_process_is_told_again():
    run = proof.guarded(
        lambda: [len(rig.build("DPO", [CUT, *GOOD], max_length=32, **ONE_EPOCH).train_dataset) for _ in range(2)]
    )
    assert run.result == [2, 2]
    assert [text.partition(":")[0] for text in run.printed] == ["rlguard[identical-pair]"] * 2


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("CPO", {}),
        ("ORPO", {}),
        ("DPO", {"loss_type": ["sigmoid", "sft"]} if VERSION >= (0, 23) else {"rpo_alpha": 1.0}),
    ],
)
def test_a_pair_that_still_teaches_is_only_reported(name, settings):
    rows = [pair(rejected=" left"), *GOOD]
    assert prove(training(name, rows, max_length=32, **settings), "identical-pair", "warn").result.rows == 3


def test_eval_pairs_are_only_reported_even_under_the_key_train():
    def eval_rows():
        evals = {"train": Dataset.from_list([CUT, pair()])}
        return len(rig.build("DPO", GOOD, given={"eval_dataset": evals}, max_length=32).eval_dataset["train"])

    assert prove(eval_rows, "identical-pair", "warn", "eval set 'train'").result == 2


@needs(VERSION >= (1, 0), "truncation in the collator")
def test_a_collator_that_does_not_truncate_keeps_long_pairs():
    from trl.trainer.dpo_trainer import DataCollatorForPreference

    untouched(training("DPO", [CUT, *GOOD], given={"data_collator": DataCollatorForPreference(0)}, max_length=32))


def test_streamed_pairs_are_checked_lazily():
    drawn = []

    def endless():
        while True:
            drawn.append(None)
            yield from (CUT, *GOOD)

    def action():
        drawn.clear()
        return rig.finish(rig.build("DPO", IterableDataset.from_generator(endless), max_length=32))

    prove(action, "identical-pair", "warn", "a pair in a batch", "32 tokens")
    assert len(drawn) < 20


@needs("DPO" in FILTERING, "length filter in DPO")
def test_a_checked_stream_can_be_sent_to_loader_workers():
    def rows():
        stream = rig.build("DPO", rig.stream([*GOOD, pair(LONG)])(), max_length=32).train_dataset
        return len(list(dill.loads(dill.dumps(stream))))

    assert prove(rows, "dropped-rows", "warn").result == 2


@pytest.mark.parametrize("name", FILTERING)
def test_rows_that_trl_drops(name):
    rows = [rig.row_for(name, LONG), rig.row_for(name), rig.row_for(name, LONG), rig.row_for(name, "Up?")]
    phrases = ["4 of 8"] if name == "KTO" else ["2 of 4", "rows 0, 2"]
    prove(training(name, rows, max_length=16), "dropped-rows", "warn", "max_length=16", *phrases)


@pytest.mark.parametrize("name", FILTERING)
def test_a_training_set_that_trl_empties(name):
    shown = prove(
        training(name, [rig.row_for(name, LONG)] * 2, max_length=16), "empty-dataset", "raise", "max_length=16"
    )
    assert isinstance(shown.bare, proof.Crash) or shown.bare.steps == 0


@pytest.mark.parametrize("name", ["DPO", "SFT", "GRPO"])
def test_a_training_set_that_was_always_empty(name):
    empty = Dataset.from_dict({key: [] for key in rig.row_for(name)})
    given = {"reward_funcs": rig.alternating} if name == "GRPO" else {}
    prove(training(name, empty, given=given), "empty-dataset", "raise", "0 rows")


def test_an_emptied_eval_set_is_a_warning():
    rows, evals = [rig.row_for("Reward")] * 2, Dataset.from_list([rig.row_for("Reward", LONG)])
    action = training("Reward", rows, given={"eval_dataset": evals}, max_length=16)
    assert prove(action, "empty-dataset", "warn", "eval set").result.steps == 2


@needs("DPO" in FILTERING, "length filter in DPO")
def test_row_numbers_are_the_users_after_a_shuffle_and_a_filter():
    table = Dataset.from_list([pair(LONG), CUT, *GOOD]).select([2, 0, 3, 1])
    findings = proof.guarded(training("DPO", table, max_length=32)).findings
    assert [(each.rule, each.details["rows"]) for each in findings] == [("dropped-rows", [1]), ("identical-pair", [3])]


@needs("DPO" in FILTERING, "length filter in DPO")
def test_streams_that_trl_filters():
    prove(training("DPO", rig.stream([pair(LONG), *GOOD] * 3), max_length=16), "dropped-rows", "warn", "streamed")
    shown = prove(training("DPO", rig.stream([pair(LONG)] * 4), max_length=16), "zero-steps", "raise", "stream")
    assert isinstance(shown.bare, proof.Crash) or shown.bare.steps == 0


@pytest.mark.parametrize("strategy", ["wrapped", "bfd" if VERSION >= (0, 20) else "ffd"])
def test_packing_changes_the_count_and_is_no_fault(strategy):
    rows = [{"prompt": LONG if strategy == "wrapped" else "Which way?", "completion": " left"}] * 8
    untouched(lambda: rig.build("SFT", rows, max_length=16, packing=True, packing_strategy=strategy).train_dataset[:])


MASKED = {"input_ids": [5, 6, 7], "labels": [-100] * 3}
LABELLED = {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        ([MASKED] * 2, {"max_length": None}),
        ([MASKED] * 2, {"dataset_kwargs": {"skip_prepare_dataset": True}}),
        ([{"text": ""}] * 2, {}),
        *[([rig.row_for("SFT", LONG)] * 2, {"max_length": 16})] * ("SFT" not in FILTERING),
    ],
)
def test_sft_with_no_label_anywhere(rows, settings):
    shown = prove(training("SFT", rows, **settings), "no-loss-tokens", "raise", "2 of 2")
    assert isinstance(shown.bare, proof.Crash) or not shown.bare.moved


def test_sft_with_some_rows_unlabelled():
    prove(training("SFT", [LABELLED, MASKED, LABELLED], max_length=None), "no-loss-tokens", "warn", "1 of 3", "row 1")
    prove(training("SFT", rig.stream([LABELLED, MASKED] * 3), max_length=None), "no-loss-tokens", "warn", "streamed")


@pytest.mark.parametrize(
    "settings",
    [
        *[{"packing": True, "packing_strategy": "wrapped"}] * (VERSION >= (0, 20)),  # before, packing drops the mask
        {"packing": True},
        *[{"shuffle_dataset": True}] * (VERSION >= (1, 0)),
    ],
)
def test_row_numbers_are_the_users_after_packing_or_shuffling(settings):
    rows = [{"text": "" if row == 5 else "Go left" + "!" * row} for row in range(8)]
    if settings.get("packing_strategy"):
        rows = [{"input_ids": [5, 6, 7], "completion_mask": [0, 0, int(row != 5)]} for row in range(8)]
        settings = settings | {"completion_only_loss": True}
    run = proof.guarded(lambda: rig.build("SFT", rows, max_length=16, **settings))
    assert [finding.details["rows"] for finding in run.findings] == [[5]]


def test_sft_with_a_collator_that_makes_its_own_labels():
    import torch

    def collate(rows):
        ids = torch.tensor([row["input_ids"] for row in rows])
        return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}

    assert untouched(training("SFT", [MASKED] * 2, given={"data_collator": collate}, max_length=None)).moved


@pytest.mark.parametrize("name", rig.GROUP_TRAINERS)
def test_fewer_prompts_than_a_generation_batch(name):
    settings = {"given": {"reward_funcs": rig.alternating}, "per_device_train_batch_size": 8}
    shown = prove(training(name, PROMPTS[:3], **settings), "zero-steps", "raise", "has 3 rows", "needs 4")
    assert isinstance(shown.bare, proof.Crash) or shown.bare.steps == 0
    untouched(training(name, PROMPTS[:7], **settings))


def test_a_grpo_trainer_that_only_evaluates():
    def evaluate():
        given = {"reward_funcs": rig.alternating, "eval_dataset": Dataset.from_list(PROMPTS[:2])}
        settings = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 2}
        return rig.build("GRPO", PROMPTS[:1], given=given, **settings).evaluate()["eval_loss"]

    untouched(evaluate)


def test_drop_last_leaves_no_batch():
    action = training("DPO", GOOD, per_device_train_batch_size=4, dataloader_drop_last=True)
    assert prove(action, "zero-steps", "raise", "2 rows").bare.steps == 0


@pytest.mark.parametrize("name", ["DPO", "Reward", "SFT"])
def test_check_counts_what_a_real_run_loses(name, tmp_path, capfd):
    rows = [rig.row_for(name, "Which way?" + LONG[: 14 * number]) for number in range(14)]
    if name != "SFT":
        rows += [rows[0] | {"rejected": rows[0]["chosen"]}, rows[0] | {key: CUT[key] for key in ("chosen", "rejected")}]
    settings = OLD_DPO_DEFAULTS if name == "DPO" and VERSION < (0, 29) else {}
    run = proof.guarded(lambda: len(rig.build(name, rows, max_length=32, **settings).train_dataset))
    lost = {finding.rule: finding.details["affected"] for finding in run.findings}
    result = checking.counts(capfd, checking.write_jsonl(tmp_path / "d.jsonl", rows), f"trl-{name.lower()}", 32)
    assert result["cut"] == lost.pop("cut-text", 0) and result["lost"] == lost != {}
    assert result["usable"] == run.result - lost.get("no-loss-tokens", 0)
    assert result["examples"] == {
        finding.rule: finding.details["rows"][:5] for finding in run.findings if finding.rule in lost
    }


def test_check_with_other_column_names_and_a_null(tmp_path, capfd):
    rows = [{"q": "Up?", "prompt": LONG, "good": "a", "bad": bad} for bad in ("b", "a", "c")]
    flags = ["--prompt-key", "q", "--chosen-key", "good", "--rejected-key", "bad"]
    result = checking.counts(capfd, checking.write_jsonl(tmp_path / "d.jsonl", rows), "trl-dpo", 32, *flags)
    assert (result["usable"], result["examples"]) == (2, {"identical-pair": [1]})
    broken = checking.write_jsonl(tmp_path / "e.jsonl", [*rows, rows[0] | {"bad": None}])
    assert checking.counts(capfd, broken, "trl-dpo", 32, *flags)["examples"]["malformed-row"] == [3]


@pytest.mark.parametrize("name", ["DPO", "SFT"])
def test_the_suggested_length_also_fits_the_rows_that_were_lost(name):
    answers = {"DPO": {"chosen": f" left{LONG[:140]}"}, "SFT": {"completion": f" left{LONG[:140]}"}}[name]
    rows = [rig.row_for(name), rig.row_for(name) | answers, rig.row_for(name, LONG * 2)]
    limits = {"max_prompt_length": None} if name == "DPO" and VERSION < (0, 29) else {}

    def found(length):
        return proof.guarded(lambda: rig.build(name, rows, max_length=length, **limits)).findings

    (message,) = [each.message for each in found(24) if each.rule == "cut-text"]
    suggested = int(re.search(r"raise max_length to (\d+)", message)[1])
    assert found(suggested) == [] != found(suggested - 1)
