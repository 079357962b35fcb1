"""Reads a model's input embedding and output layer, and finds the ids that they cannot serve."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rlguard.adapters.torch import _weights
from rlguard.adapters.transformers import _vocabulary
from rlguard.core import signals
from rlguard.patch.call import Call
from rlguard.patch.targets import Target
from rlguard.rules.base import Fault
from rlguard.rules.tokens import unknown_token

_ALIKE = 0.05
"""Of the usual distance between a row and the mean of all. Trained rows are about 1.4 of that apart."""
_MOST_ROWS = 2048
_INDEX_ERROR = re.compile(r"index out of range|out of bounds|device-side assert|CUDA error|CUBLAS_STATUS")


def loader(framework: str) -> Target:
    """Every batch comes from here, after the collator and while it is still on the CPU."""
    return Target("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", framework=framework)


def fields(model: Any, processor: Any, batch: Any, *, as_it_is: bool) -> dict[str, Any]:
    """Return the model's fields of a Tokens. The ids are not `as_it_is` if they may yet change or lose padding."""
    model, tokenizer = innermost(model), _vocabulary.tokenizer_in(processor)
    if model is None or tokenizer is None:
        return {}
    stops = _vocabulary.stop_ids(tokenizer, getattr(model, "generation_config", None))
    certain = as_it_is and type(model).__module__.startswith(("transformers.models.", "openrlhf."))
    return {
        "embedding_size": lambda: size(model),
        "frozen_embedding": lambda: _is_frozen(model),
        "unknown_ids": lambda: beyond(model, batch, size(model)) if certain else (),
        "untrained_stop_ids": lambda: _untrained(model, tokenizer, stops),
    }


def innermost(model: Any) -> Any:
    """Return the model of transformers' inside any wrappers, or None."""
    from transformers import PreTrainedModel

    modules = model.modules() if hasattr(model, "modules") else ()
    return next((each for each in modules if isinstance(each, PreTrainedModel)), None)


def size(model: Any) -> int | None:
    from torch.nn import Embedding

    with signals.suppress(AttributeError, NotImplementedError):
        tables = [each for each in model.get_input_embeddings().modules() if isinstance(each, Embedding)]
        # Under ZeRO-3 the weight is empty. After a resize by hand, it alone is right. Tensor parallelism leaves each
        # rank a part of both, and then only the config knows.
        sizes = [max(each.num_embeddings, len(each.weight) * (each.weight.ndim == 2)) for each in tables]
        return max(*sizes, _configured_size(model)) if sizes else None
    return None


def beyond(model: Any, batch: Any, rows: int | None) -> list[int]:
    """Return the ids that have no row. A multimodal model replaces the placeholders that its config names."""
    found = {each for ids in _ids_in(batch) if rows and int(ids.max()) >= rows for each in ids[ids >= rows].tolist()}
    settings = vars(model.config).items() if found else ()
    placeholder = re.compile(r"(?!pad_|bos_|eos_).*_token_(id|index)")
    return sorted(found - {value for name, value in settings if placeholder.fullmatch(name) and type(value) is int})


class LateIds:
    """Keeps the latest batches as they were on the CPU. After a device-side assert, nothing on the GPU can be read."""

    def __init__(self, ahead: int) -> None:
        """`ahead` is how many further batches may be loaded before the model gets one."""
        self._batches: deque[list[Any]] = deque(maxlen=ahead + 1)

    def see(self, batch: Any) -> None:
        """Keep the batch. Of a mapping, only the ids are kept."""
        if type(batch) is dict and "input_ids" in batch:
            batch = [batch["input_ids"]]
        elif type(batch) is not list and hasattr(batch, "keys"):
            batch = [batch[name] for name in batch.keys() if "input_ids" in str(name)]  # noqa: SIM118
        self._batches.append(batch)

    def explain(self, call: Call, model: Any, processor: Any, names: Mapping[str, str]) -> Fault | None:
        model, tokenizer = innermost(model), _vocabulary.tokenizer_in(processor)
        if not is_index_error(call.error) or model is None or tokenizer is None or not (rows := size(model)):
            return None
        ids = beyond(model, [ids for batch in self._batches for ids in _ids_in(batch) if ids.is_cpu], rows)
        if not ids:
            return None
        special_tokens = _vocabulary.special_tokens(tokenizer)
        return unknown_token.found(ids, rows, len(tokenizer), special_tokens, names, frozen=_is_frozen(model))


def is_index_error(error: Exception | None) -> bool:
    return isinstance(error, (IndexError, RuntimeError)) and bool(_INDEX_ERROR.search(str(error)))


def _configured_size(model: Any) -> int:
    """Return the config's vocabulary size, or 0 if it has none or several."""
    with signals.suppress(AttributeError, ValueError):
        return int(model.config.get_text_config().vocab_size or 0)
    return 0


def _is_frozen(model: Any) -> bool:
    """Return whether the input embedding has weights of its own, and none is trained."""
    parameters = list(model.get_input_embeddings().parameters())
    return bool(parameters) and not any(each.requires_grad for each in parameters)


def _ids_in(batch: Any) -> Iterator[Any]:
    if hasattr(batch, "is_floating_point"):
        ids = batch.values() if batch.is_nested else batch
        if ids.numel() and not ids.is_floating_point():
            yield ids
    elif isinstance(batch, (list, tuple)):
        yield from (ids for each in batch if hasattr(each, "is_floating_point") for ids in _ids_in(each))
    elif isinstance(batch, Mapping):
        yield from _ids_in([batch[name] for name in batch if "input_ids" in str(name)])


def _untrained(model: Any, tokenizer: Any, stops: Sequence[int]) -> list[int]:
    """Untrained rows are those of added tokens, or pad the layer's size."""
    import torch

    head = model.get_output_embeddings()
    weight: Any = getattr(head, "weight", None)
    # FSDP may have taken the parameter, and left a view that does not say whether it is trained.
    if not isinstance(weight, torch.nn.Parameter) or any(each.requires_grad for each in head.parameters()):
        return []
    rows = _weights.readable(weight)
    if rows is None or rows.ndim != 2 or rows.shape != weight.shape or not hasattr(head, "in_features"):
        return []
    if len(rows) < _configured_size(model):  # a rank's part of it
        return []
    others = {*_vocabulary.special_tokens(tokenizer), *range(len(tokenizer), len(rows))} - set(stops)
    spread = rows[:: max(1, len(rows) // _MOST_ROWS)].float()
    mean = rows.mean(dim=0).float()
    reserved = rows[[each for each in sorted(others)[:_MOST_ROWS] if each < len(rows)]].float()
    near = _ALIKE * (spread - mean).norm(dim=1).median()

    def is_untrained(row: Any) -> bool:
        """A resize puts a new row at the mean. A padding token's row may be 0, and is near that only by chance."""
        rivals = torch.cat([reserved, mean[None]]) if row.any() else reserved
        return bool(((rivals - row).norm(dim=1) < near).any())

    return [stop for stop in stops if stop < len(rows) and is_untrained(rows[stop].float())]
