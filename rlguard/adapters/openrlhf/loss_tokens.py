"""SFT rows with an empty loss mask."""

from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _filters, _tables
from rlguard.patch.call import Call
from rlguard.patch.guard import RUN, HookBody, guard, instance
from rlguard.rules.base import quoted
from rlguard.rules.tokens import no_loss_tokens

_LONGEST_TOKEN = 64
"""Characters. A longer text is taken to be more than one token."""


@guard(
    "openrlhf.datasets.sft_dataset:SFTDataset.__init__",
    rules=[no_loss_tokens.RULE],
    reads=["dataset"],
    run_of=instance,
    users_code=lambda call: _callers.first_override(call.instance, ("__init__", "collate_fn"), "openrlhf"),
)
def loss_tokens(call: Call) -> HookBody:
    with _filters.watching("openrlhf") as filters:
        yield RUN
    dataset = call.instance
    if not all(
        _callers.defined_in(getattr(dataset, name, None), "openrlhf") for name in ("__getitem__", "get_loss_mask")
    ):
        return
    size = len(dataset.prompts)
    if dataset.pretrain_mode:
        short = [row for row, text in enumerate(_tables.in_chunks(dataset.prompts)) if len(text) <= _LONGEST_TOKEN]
        rows = [row for row in short if dataset[row][0].numel() < 2]
        yield no_loss_tokens.check(
            _filters.source_rows(filters, rows, size),
            size,
            cause="the text is empty, or a single token",
            fix="remove these rows",
        )
    elif dataset.multiturn:
        rows = [row for row, spans in enumerate(_tables.in_chunks(dataset.response_ranges)) if not spans]
        if rows := _filters.source_rows(filters, rows, size):
            cause = f"only turns with the role 'assistant' are trained on, and these rows have {_roles(call, rows)}"
            yield no_loss_tokens.check(rows, size, cause=cause, fix="rename the answering role to 'assistant'")


def _roles(call: Call, rows: list[int]) -> str:
    chats: Any = _tables.cells(call["dataset"].select(rows[: _tables.CHUNK]), call.instance.input_key)
    return quoted(dict.fromkeys(message["role"] for chat in chats for message in chat), shown=5)
