"""SFT rows with an empty loss mask."""

from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _filters, _tables
from rlguard.adapters.openrlhf import _eval_sets
from rlguard.events import Dataset, Reason
from rlguard.patch.call import Call
from rlguard.patch.guard import RUN, HookBody, guard, instance
from rlguard.rules.base import quoted

_LONGEST_TOKEN = 64
"""Characters. A longer text is taken to be more than one token."""


@guard("openrlhf.datasets.sft_dataset:SFTDataset.__init__", emits=[Dataset], reads=["dataset"], run_of=instance)
def loss_tokens(call: Call) -> HookBody:
    with _filters.watching("openrlhf") as filters:
        yield RUN
    dataset = call.instance
    if _callers.first_override(dataset, ("__getitem__", "get_loss_mask"), "openrlhf"):
        return
    size = len(dataset.prompts)

    def without_loss() -> dict[Reason, list[int]]:
        if dataset.pretrain_mode:
            short = [row for row, text in enumerate(_tables.in_chunks(dataset.prompts)) if len(text) <= _LONGEST_TOKEN]
            rows = _filters.source_rows(filters, [row for row in short if dataset[row][0].numel() < 2], size)
            return {Reason("the text is empty, or a single token", "remove these rows"): rows}
        spans = enumerate(_tables.in_chunks(dataset.response_ranges)) if dataset.multiturn else ()
        if not (rows := _filters.source_rows(filters, [row for row, own in spans if not own], size)):
            return {}
        cause = f"only turns with the role 'assistant' are trained on, and these rows have {_roles(call, rows)}"
        return {Reason(cause, "rename the answering role to 'assistant'"): rows}

    users_code = _callers.first_override(dataset, ("__init__", "collate_fn"), "openrlhf")
    call.emit(_eval_sets.event(call, size, without_loss=without_loss, users_code=users_code))


def _roles(call: Call, rows: list[int]) -> str:
    chats: Any = _tables.cells(call["dataset"].select(rows[: _tables.CHUNK]), call.instance.input_key)
    return quoted(dict.fromkeys(message["role"] for chat in chats for message in chat), shown=5)
