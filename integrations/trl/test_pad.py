import copy
import pickle

import dill
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from trl.trainer import utils

import rlguard
from integrations import proof
from integrations.proof import needs, prove, untouched
from integrations.trl import rig

T = torch.tensor


def padding(rows, *args, **options):
    return lambda: utils.pad(rows, *args, **options)


@pytest.mark.parametrize("rows", [[], (), torch.zeros(0, 3)])
def test_an_empty_batch_names_its_caller(rows):
    shown = prove(padding(rows), "empty-batch", "raise", "called from integrations.trl.test_pad.")
    assert shown.bare.is_a(ValueError, "zero-size array")


@pytest.mark.parametrize(
    ("rows", "phrases"),
    [
        ([T([1]), T([1]), T([[1, 2]])], ["row 2", "(1,), (1,), (1, 2)"]),
        ([T(1), T(2)], ["rows 0, 1", "()"]),
        ([T([1]), None], ["row 1 is a NoneType"]),
        ([[1], [1, 2]], ["row 0 is a list"]),
    ],
)
def test_malformed_rows(rows, phrases):
    assert isinstance(prove(padding(rows), "malformed-batch", "raise", *phrases).bare, proof.Crash)


def test_no_pad_value():
    shown = prove(padding([T([1]), T([1, 2])], padding_value=None), "malformed-batch", "raise", "pad_token")
    assert shown.bare.is_a(TypeError)


def test_an_empty_first_row_no_longer_turns_ids_into_floats():
    shown = prove(padding([T([]), T([5, 16777217])]), "dtype-mismatch", "fix")
    assert shown.bare.dtype == torch.float32
    assert proof.bits(shown.result) == proof.bits(T([[0, 0], [5, 16777217]]))


@pytest.mark.parametrize(
    "rows",
    [
        [T([0]), T([-0.7, -1.9])],
        [T([True]), T([5, 0])],
        [T([1], dtype=torch.int32), T([2**31 + 5])],
        [T([1.0], dtype=torch.bfloat16), T([50257])],
    ],
)
def test_values_that_would_change(rows):
    shown = prove(padding(rows), "dtype-mismatch", "raise", "row 1")
    assert shown.bare[1].tolist() != rows[1].tolist()


@needs(rig.VERSION >= (1, 0), "padding of prompts by pad()")
def test_an_empty_prompt_in_grpo():
    rows = [{"prompt": ""}, {"prompt": "Hi"}]
    settings = {"shuffle_dataset": False, "per_device_train_batch_size": 4, "max_steps": 1}
    shown = prove(
        rig.training("GRPO", rows, given={"reward_funcs": rig.alternating}, **settings), "dtype-mismatch", "fix"
    )
    assert isinstance(shown.bare, proof.Crash)
    assert shown.result.steps == 1


@needs(rig.VERSION < (1, 0), "prompts that DPO pads apart")
def test_an_empty_prompt_in_dpo():
    def collate():
        trainer = rig.build("DPO", [rig.pair(""), rig.pair()])
        return trainer.data_collator(list(trainer.train_dataset))["prompt_input_ids"].dtype

    shown = prove(collate, "dtype-mismatch", "fix")
    assert (shown.bare, shown.result) == (torch.float32, torch.int64)


@pytest.mark.parametrize(
    "action",
    [
        padding([T([], dtype=torch.long)] * 2),
        padding([T([]), T([])]),
        padding([T([5, 6]), T([])]),
        padding([T([[1, 2]]), T([[3], [4]])], -100, "left"),
        padding([T([1.0]), T([1.0, 2.0])], float("-inf")),
        padding([T([0.1], dtype=torch.bfloat16), T([0.1, 0.2]), T([0.3], dtype=torch.float64)]),
        padding([T([1], dtype=torch.int32), T([2, 3])]),
        padding((T([1]), T([1, 2]))),
        padding(T([[1, 2], [3, 4]])),
        padding([T([1.0], requires_grad=True), T([1.0, 2.0])]),
    ],
)
def test_what_must_pass(action):
    untouched(action)


@given(
    st.integers(1, 3).flatmap(lambda rank: st.lists(st.tuples(*[st.integers(0, 4)] * rank), min_size=1, max_size=6)),
    st.sampled_from([torch.int64, torch.int32, torch.bool, torch.float32, torch.bfloat16]),
    st.sampled_from([0, -100, 1]),
    st.sampled_from(["left", "right"]),
    st.sampled_from([None, 1, 8]),
)
def test_guarded_pad_equals_bare_pad(shapes, dtype, value, side, multiple):
    generator = torch.Generator().manual_seed(len(shapes))
    rows = [(torch.rand(shape, generator=generator) * 9).to(dtype) for shape in shapes]
    untouched(padding(rows, value, side, multiple))


def test_an_unknown_fault_keeps_its_type_and_gains_a_note():
    error = proof.guarded(padding([T([1, 2])], padding_side="Left")).result.error
    assert type(error) is ValueError
    assert "tensors=list[1: Tensor(2; int64)], padding_side=str[4]" in error.__notes__[0]


def test_the_guard_holds_by_name_when_pickled_and_under_torch_compile():
    from trl.trainer import dpo_trainer

    rlguard.install()
    copies = [
        dpo_trainer.pad,
        copy.deepcopy(utils.pad),
        *(each.loads(each.dumps(utils.pad)) for each in (pickle, dill)),
    ]
    for pad in [*copies, torch.compile(utils.pad, backend="eager")]:
        assert pad([T([]), T([7])]).dtype == torch.int64
