import asyncio
import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchdata.stateful_dataloader import StatefulDataLoader
from verl import DataProto
from verl.utils.dataset import rl_dataset

from integrations import proof
from integrations.proof import chat, needs, prove, untouched, untouched_in_every_mode
from integrations.verl import rig
from integrations.verl.rig import STACKS_LISTS, VERSION, cells, contents


def test_every_guard_attaches():
    proof.assert_every_guard_attaches("verl")


def collating(rows):
    return lambda: rl_dataset.collate_fn(rows)


@pytest.mark.parametrize("workers", [0, 2])
def test_from_parquet_to_concat_with_turn_counts_1_1_1_3(workers):
    rows = [{"prompt": chat("Hi"), "history": chat(*["Hi"] * turns)} for turns in (1, 1, 1, 3)]

    def turn_counts():
        loader = StatefulDataLoader(
            rig.dataset(rows), batch_size=2, num_workers=workers, collate_fn=rl_dataset.collate_fn
        )
        parts = [DataProto.from_single_dict(batch) for batch in loader]
        joined = DataProto.concat(parts)
        return [part.non_tensor_batch["history"].shape for part in parts], list(
            map(len, joined.non_tensor_batch["history"])
        )

    if STACKS_LISTS:
        assert proof.outcome(turn_counts).is_a(ValueError, "same number of dimensions")
        result = proof.guarded(turn_counts).result
    else:
        result = proof.fixed_upstream(turn_counts, "ragged-column in collate_fn")
    assert result == ([(2,), (2,)], [1, 1, 1, 3])


@needs(STACKS_LISTS, "collate_fn that stacks lists")
def test_ordinary_reshaping_is_counted_keeps_the_cell_type_and_is_no_warning(capsys):
    key = "raw_prompt_ids"
    shown = prove(collating([{key: [1, 2]}, {key: [3, 4]}]), "ragged-column", "fix")
    assert (shown.bare[key].shape, shown.result[key].shape) == ((2, 2), (2,))
    assert proof.bits(shown.result[key][1]) == proof.bits(shown.bare[key][1])
    assert "rlguard" not in capsys.readouterr().err
    assert proof.guarded(collating([{key: [1, 2]}]), rules="ragged-column=off").result[key].shape == (1, 2)
    assert proof.guarded(collating([{"answers": ["a", "b"]}])).result["answers"].shape == (1,)


@needs(STACKS_LISTS, "collate_fn that stacks lists")
@pytest.mark.parametrize("cell", [[1.0, 2.0], (1, 2), np.array([1.0, 2.0]), [[1, 2], [3, 4]], [True, False]], ids=str)
def test_the_users_column_of_numbers_keeps_its_shape(cell):
    action = collating([{"weights": cell}] * 3)
    assert untouched_in_every_mode(action)["weights"].shape == (3, *np.shape(cell))
    assert proof.guarded(action, rules="ragged-column=fix").result["weights"].shape == (3,)


@needs(STACKS_LISTS, "collate_fn that stacks lists")
@pytest.mark.parametrize("later", [[[5], [6]], [[5], [6, 7, 8]]], ids=["another length", "ragged"])
def test_it_is_mended_where_shapes_clash(later):
    def action():
        batches = [[{"t": torch.ones(1), "weights": cell} for cell in cells] for cells in ([[1, 2], [3, 4]], later)]
        joined = DataProto.concat([DataProto.from_single_dict(rl_dataset.collate_fn(rows)) for rows in batches])
        return list(map(list, joined.non_tensor_batch["weights"]))

    shown = prove(action, "ragged-column", "fix")
    assert shown.bare.is_a(ValueError) and shown.result == [[1, 2], [3, 4], *later]


def test_arrays_that_agree_only_in_their_first_dimension():
    rows = [{"t": torch.ones(1), "x": np.ones((2, width), "float32")} for width in (3, 4)]
    if STACKS_LISTS:
        shown = prove(collating(rows), "ragged-column", "fix", "(2, 3), (2, 4)")
        assert shown.bare.is_a(ValueError)
    batch = shown.result if STACKS_LISTS else untouched(collating(rows))
    assert batch["t"].shape == (2, 1)
    assert [cell is row["x"] for cell, row in zip(batch["x"], rows, strict=True)] == [True, True]


VALUES = st.recursive(
    st.none() | st.integers(0, 9) | st.text("ab", max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("k"), inner),
    max_leaves=5,
)
ARRAYS = st.lists(st.integers(1, 3), min_size=1, max_size=3).map(np.ones)


def plain(value):
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return [plain(each) for each in value] if isinstance(value, list) else value


@given(
    st.lists(VALUES, min_size=1, max_size=4) | st.lists(ARRAYS, min_size=1, max_size=3),
    st.sampled_from(["x", "raw_prompt"]),
)
def test_every_cell_equals_its_input(values, key):
    column = proof.guarded(collating([{key: value} for value in values]), rules="ragged-column=fix").result[key]
    assert column.shape == (len(values),)
    assert plain(list(column)) == plain(values)


def chat_batch(turn_counts):
    rows = rig.dataset(
        [{"prompt": chat(*["Hi"] * turns)} for turns in turn_counts], return_raw_chat=True, max_prompt_length=128
    )
    return DataProto.from_single_dict(rl_dataset.collate_fn([rows[0], rows[1]]))


async def reply(*args, messages=None, **_):
    """Stands in for the LLM."""
    messages = args[1] if messages is None else messages
    messages.append({"role": "assistant", "content": "Hello"})
    return messages


def through_chat_scheduler(turn_counts):
    from verl.workers.rollout.chat_scheduler import ChatCompletionScheduler, ToolCompletionCallback

    callback = object.__new__(ToolCompletionCallback)
    callback.tokenizer, callback._tool_schemas = proof.tokenizer(), None
    scheduler = object.__new__(ChatCompletionScheduler)
    vars(scheduler).update(
        model_name="toy",
        config=SimpleNamespace(temperature=1, top_p=1, n=1),
        completion_callback=callback,
        _submit_chat_completions_semaphore=reply,
    )
    return contents(asyncio.run(scheduler.generate_sequences(chat_batch(turn_counts))))["tensors"]


def through_agent_loop(turn_counts):
    from verl.experimental.agent_loop.agent_loop import AgentLoopWorker

    settings = SimpleNamespace(actor_rollout_ref=SimpleNamespace(rollout=SimpleNamespace(temperature=1, top_p=1)))
    worker = SimpleNamespace(config=settings, _run_agent_loop=reply, _postprocess=list)
    generate = inspect.unwrap(AgentLoopWorker.__ray_actor_class__.generate_sequences)
    return asyncio.run(generate(worker, chat_batch(turn_counts)))


@needs(STACKS_LISTS, "rollout that calls .tolist() on raw_prompt")
@pytest.mark.parametrize("rollout", [through_chat_scheduler, *[through_agent_loop] * (VERSION >= (0, 5))])
def test_rollouts_still_read_raw_prompt(rollout):
    untouched(lambda: rollout([1, 1]), allow=["ragged-column"])
    shown = prove(lambda: rollout([1, 3]), "ragged-column", "fix")
    assert shown.bare.is_a(AttributeError, "tolist")
    assert not isinstance(shown.result, proof.Crash)


def test_no_rows():
    assert prove(collating([]), "empty-batch", "raise").bare == {}
    assert prove(lambda: DataProto.concat([]), "empty-batch", "raise").bare.is_a(IndexError)


@pytest.mark.parametrize(
    ("odd", "phrase"),
    [
        ({}, "missing in row 2"),
        ({"x": [1, 2]}, "not a tensor in row 2"),
        ({"x": None}, "not a tensor in row 2"),
        ({"x": torch.ones(3)}, "a tensor (3,) in row 2"),
        (None, "row 2 is a NoneType"),
    ],
)
def test_rows_that_do_not_match(odd, phrase):
    shown = prove(collating([{"x": torch.ones(2)}] * 2 + [odd]), "malformed-batch", "raise", phrase)
    assert isinstance(shown.bare, proof.Crash) or len(shown.bare["x"]) < 3


def part(width=2, **columns):
    return DataProto.from_dict({"t": torch.ones(2, width)}, columns)


def joining(*makers):
    return lambda: contents(DataProto.concat([make() for make in makers]))


def test_concat_of_list_columns_that_disagree():
    shown = prove(joining(lambda: part(x=[[1], [2]]), lambda: part(x=[[3], [4, 5]])), "ragged-column", "fix")
    assert shown.bare.is_a(ValueError)
    assert plain(list(shown.result["columns"]["x"])) == [[1], [2], [3], [4, 5]]


def test_concat_leaves_its_parts_as_they_were():
    parts = [part(x=[[1], [2]]), part(x=[[3], [4, 5]])]
    assert len(proof.guarded(lambda: DataProto.concat(parts)).result) == 4
    assert parts[0].non_tensor_batch["x"].shape == (2, 1)


def test_the_union_of_text_columns():
    def union(names):
        parts = [DataProto.from_dict({"x": torch.ones(2)}, {"name": np.array(each)}) for each in (["a", "b"], names)]
        return rig.contents(parts[0].union(parts[1]))

    if not isinstance(proof.outcome(lambda: union(["a", "b"])), proof.Crash):
        untouched(lambda: union(["a", "b"]))  # the fault came in 0.6
        return
    shown = prove(lambda: union(["a", "b"]), "ragged-column", "fix", "'name'")
    assert shown.bare.is_a(TypeError)
    assert shown.result["columns"]["name"].tolist() == ["a", "b"]
    prove(lambda: union(["a", "c"]), "malformed-batch", "raise", "'name'")


def test_concat_after_make_iterator():
    def action():
        whole = DataProto.from_dict({"t": torch.ones(4)}, {"x": cells([[1], [2], [3], [4, 5]])})
        return contents(DataProto.concat(list(whole.make_iterator(2, 1))))

    assert prove(action, "ragged-column", "fix").result["columns"]["x"].shape == (4,)


def test_building_a_batch_from_arrays_that_numpy_cannot_stack():
    arrays = [np.ones((2, 3)), np.ones((2, 4))]
    for action in (lambda: contents(part(x=arrays)), lambda: contents(next(part(x=cells(arrays)).make_iterator(2, 1)))):
        shown = prove(action, "ragged-column", "fix")
        assert shown.bare.is_a(ValueError)
        assert [cell.shape for cell in shown.result["columns"]["x"]] == [(2, 3), (2, 4)]


@pytest.mark.parametrize(
    "makers",
    [
        [lambda: part(x=np.ones((2, 3)))] * 2,
        [lambda: part(x=[[1], [2]])] * 2,
        [lambda: DataProto(meta_info={"step": 1})] * 2,
    ],
)
def test_concats_that_must_pass(makers):
    untouched(joining(*makers))


def test_an_empty_first_part_would_lose_every_tensor():
    assert prove(joining(DataProto, part), "malformed-batch", "raise", "'t'", "part 0").bare["tensors"] == {}


@pytest.mark.parametrize(
    "makers",
    [(part, lambda: part(x=[1, 2])), (lambda: part(x=[1, 2]), part), (part, lambda: part(3)), (part, DataProto)],
)
def test_parts_that_do_not_match(makers):
    assert isinstance(prove(joining(*makers), "malformed-batch", "raise", "in part").bare, proof.Crash)
