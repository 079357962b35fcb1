"""Gives the Images of each row that verl's SFT dataset has cut."""

from typing import Any

from rlguard.adapters.transformers import _vision
from rlguard.adapters.verl import _sft
from rlguard.events import Images
from rlguard.patch.guard import RUN, Call, HookBody, Target, guard, instance


def _needs_no_look(args: tuple[Any, ...], _: object) -> bool:
    return not _sft.has_images(args[0]) or hasattr(args[0], "is_rlguards_twin")


@guard(
    Target("verl.utils.dataset.multiturn_sft_dataset:MultiTurnSFTDataset.__getitem__", "0.7.1"),
    emits=[Images],
    reads=["item"],
    fast_path=_needs_no_look,
    run_of=instance,
)
def row(call: Call) -> HookBody:
    yield RUN
    dataset, ids = call.instance, call.result["input_ids"]
    grids = call.result.get("multi_modal_inputs", {}).get("image_grid_thw")
    if grids is None or len(ids) < dataset.max_length or not (placeholder := _vision.placeholder(dataset.processor)):
        return
    needed = int(grids.prod(dim=-1).sum()) // dataset.processor.image_processor.merge_size**2
    is_a_sample = getattr(dataset, "shuffle", False) and getattr(dataset, "max_samples", -1) == len(dataset)
    event = Images(
        placeholder=placeholder,
        placeholders=[int((ids == placeholder[0]).sum())],
        needed=[needed],
        limit=dataset.max_length,
        source_rows=[None if is_a_sample else int(call["item"])],
        names={"max_length": "data.max_length"},
        is_fatal=True,
        users_code="" if type(dataset).__module__.startswith("verl.") else "dataset",
    )
    call.emit(event)
