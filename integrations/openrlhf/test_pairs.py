import functools
import pickle
import random

import datasets
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from openrlhf.datasets import RewardDataset
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from integrations import checking, proof
from integrations.openrlhf import rig
from integrations.openrlhf.rig import LONG, MAX_LEN, is_identical, items, pair, pairs
from integrations.proof import SMOL, chat, prove, untouched
from rlguard.adapters.openrlhf import _byte_screen, _pair_search

CUT = pair(chosen=LONG + " left", rejected=LONG + " right")


def test_every_guard_attaches():
    proof.assert_every_guard_attaches("openrlhf")


@pytest.mark.parametrize("is_dpo", [False, True])
@pytest.mark.parametrize("templated", [False, True])
def test_exactly_the_identical_pairs_go(is_dpo, templated):
    rows = [
        pair("Go:", " on" * shared + " left" + LONG, " on" * shared + " right" + LONG, margin=shared)
        for shared in range(60)
    ]
    if templated:
        rows = [
            row | {"prompt": chat(row["prompt"])} | {key: chat("", row[key])[1:] for key in ("chosen", "rejected")}
            for row in rows
        ]
    shown = prove(
        lambda: items(pairs(rows, 80 if templated else 48, chat=templated, is_dpo=is_dpo)),
        "identical-pair",
        "fix",
        f"raise {MAX_LEN}",
    )
    distinct = [item for item in shown.bare if not is_identical(item)]
    assert 0 < len(distinct) < 60
    assert distinct[-1][0][0, -2] != distinct[-1][2][0, -2]  # the last survivor differs at token L-2
    assert proof.bits(shown.result) == proof.bits(distinct)


@pytest.mark.parametrize("is_dpo", [False, True])
@pytest.mark.parametrize("first", ["on", "off"])
def test_several_processes_and_a_warm_cache(tmp_path, is_dpo, first):
    path = checking.write_jsonl(tmp_path / "rows.jsonl", [CUT, pair(), CUT, pair("Up?")])

    def size():
        table = datasets.load_dataset("json", data_files=str(path), split="train", cache_dir=str(tmp_path))
        return len(pickle.loads(pickle.dumps(pairs(table, is_dpo=is_dpo, num_processors=2).chosens)))

    runs = {"on": lambda: proof.guarded(size).result, "off": size}
    order = [first, *(state for state in runs if state != first)]
    sizes = [(state, runs[state]()) for state in order]
    cached = set(tmp_path.rglob("cache-*"))
    sizes += [(state, runs[state]()) for state in order]
    assert set(sizes) == {("on", 2), ("off", 4)}
    assert cached == set(tmp_path.rglob("cache-*")) != set()


def test_healthy_pairs_and_the_tokenizer_are_untouched():
    def action():
        words = proof.tokenizer.__wrapped__()
        dataset = pairs([pair(), pair("Up?", LONG[:90] + " a", LONG[:90] + " b")], tokenizer=words)
        return words.backend_tokenizer.truncation, items(dataset)

    untouched(action)


def test_strict_mode_stops_instead_of_dropping():
    assert proof.guarded(lambda: pairs([CUT, pair()]), "strict").result.error.rule == "identical-pair"


def test_an_emptied_set_is_a_warning_here():
    run = proof.guarded(lambda: len(pairs([CUT])))
    assert (run.result, run.rules) == (0, ["identical-pair", "empty-dataset"])


def test_pairs_that_still_feed_an_nll_loss_are_only_reported():
    prove(lambda: len(pairs([CUT, pair()], is_dpo=True, model={"nll_loss_coef": 0.2})), "identical-pair", "warn")


def test_row_numbers_are_those_of_the_input():
    findings = proof.guarded(lambda: pairs([pair(LONG), pair(), CUT], is_dpo=True)).findings
    assert [(each.rule, each.details["rows"]) for each in findings] == [("dropped-rows", [0]), ("identical-pair", [2])]


def test_a_subclass_is_judged_by_its_own_items_and_keeps_its_columns_in_step():
    def action():
        class FirstTokens(RewardDataset):
            def __init__(self, table, *args, **kwargs):
                super().__init__(table, *args, **kwargs)
                self.keep, self.weights = 8, list(table["weight"])

            def __getitem__(self, row):
                random.random(), torch.rand(1)
                return *(each[:, : self.keep] for each in super().__getitem__(row)[:4]), self.weights[row]

        random.seed(0), torch.manual_seed(0)
        dataset = pairs(
            [pair("Which way is it to the sea?", weight=1), pair(weight=2)], cls=FirstTokens, num_processors=2
        )
        return random.random(), torch.rand(1).item(), [item[4] for item in items(dataset)]

    shown = prove(action, "identical-pair", "fix")
    assert shown.result == (*shown.bare[:2], [2])


@functools.cache
def llama_style():
    """SmolLM2's vocabulary behind the normalizer and split that Llama 3 and Qwen use."""
    core = proof.tokenizer.__wrapped__(SMOL).backend_tokenizer
    core.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(_byte_screen._LLAMA_SPLIT), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_end|>")


BYTE_LEVEL = [SMOL, "distilbert/distilgpt2", "llama-style"]
FRAGMENTS = [
    " hill",
    "hill",
    " ",
    "  ",
    "\n",
    "'s",
    "'",
    "7",
    "42",
    "\u4e2d",
    "\u6587",
    "\u00e9",
    "e\u0301",
    "\U0001f642",
]
FRAGMENTS += [
    "\x04",
    "\t",
    "?",
    "A",
    " understand",
    "ing",
    "<|im_end|>",
    "<|endoftext|>",
    "</s>",
    "[SEP]",
    "<|",
    "\u00a0",
]


def text(most):
    return st.lists(st.sampled_from(FRAGMENTS), max_size=most).map("".join)


@pytest.mark.parametrize("name", [*BYTE_LEVEL, "google-t5/t5-small", "google-bert/bert-base-uncased"])
@pytest.mark.parametrize("side", ["right", pytest.param("left", marks=pytest.mark.long_tail)])
def test_the_search_agrees_with_reading_every_item(name, side):
    words = llama_style() if name == "llama-style" else proof.tokenizer(name, truncation_side=side)
    words.truncation_side = side
    assert bool(_byte_screen.ByteScreen.of(words)) == (name in BYTE_LEVEL and side == "right")
    dataset = pairs([pair()])
    dataset.tokenizer = words

    @settings(max_examples=60)
    @given(st.lists(st.tuples(text(14), text(2), text(2), text(5)), min_size=8, max_size=12), st.integers(2, 16))
    def agrees(rows, length):
        dataset.prompts, dataset.extras = [row[0] for row in rows], [0] * len(rows)
        dataset.chosens, dataset.rejects = ([row[which] + row[3] for row in rows] for which in (1, 2))
        dataset.max_length = length
        truth = [row for row, item in enumerate(items(dataset)) if is_identical(item)]
        assert list(_pair_search._search_in_batches(dataset)) == truth

    agrees()


@pytest.mark.parametrize(
    ("name", "chosen", "rejected", "identical"),
    [
        (SMOL, "a\x04 b", "a b", True),
        ("google-t5/t5-small", "a \u4e2d", "a \u6587", True),
        ("distilbert/distilgpt2", "they have somethin new", "they have something new", False),
    ],
)
def test_cases_that_defeat_the_obvious_shortcuts(name, chosen, rejected, identical):
    words = proof.tokenizer(name)
    length = 64 if identical else len(words.encode("they have somethin")) + 1
    dataset = pairs([pair("", chosen, rejected)], length)
    dataset.tokenizer = words
    assert is_identical(dataset[0]) == identical
    assert list(_pair_search._search_in_batches(dataset)) == [0] * identical


def test_no_training_text_reaches_the_record(tmp_path, monkeypatch):
    monkeypatch.setenv("RLGUARD_LOG_DIR", str(tmp_path))
    assert len(proof.guarded(lambda: rig.pairs([CUT, pair(LONG), pair()], is_dpo=True)).findings) == 2
    (record,) = tmp_path.iterdir()
    assert "over the" not in record.read_text()


@pytest.mark.parametrize(("rank", "patience", "shown"), [("0", 0, True), ("1", 0, False), ("0", 3, False)])
def test_a_long_search_shows_progress_on_one_rank(monkeypatch, capsys, rank, patience, shown):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setattr(_pair_search, "_QUIET_SECONDS", patience)
    proof.guarded(lambda: pairs([pair()]))
    assert ("comparing pairs" in capsys.readouterr().err) == shown
