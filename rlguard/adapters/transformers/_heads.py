"""Describes a reward model's head, and tells whether transformers loaded it or made it up.

That is known only while the model loads. The user may load the head afterwards, so a few of its values are kept too.
"""

from collections.abc import Iterable
from typing import Any

from rlguard.adapters.torch import _weights
from rlguard.events import Head
from rlguard.patch.call import Call
from rlguard.patch.targets import Target

_NAMES = ("score", "classifier")
_VALUES = 16


def loaders(framework: str) -> tuple[Target, Target]:
    """Each release of transformers has a result to read at one of them."""
    owner = "transformers.modeling_utils:PreTrainedModel"
    return (
        Target(f"{owner}._load_pretrained_model", framework=framework),
        Target(f"{owner}._finalize_model_loading", "5.5", framework=framework),
    )


def note_loading(call: Call) -> None:
    """Remember a head that one of the `loaders` has just made up."""
    model, result = call["model"], call.result
    if hasattr(result, "missing_keys"):
        missing, unexpected, mismatched = result.missing_keys, result.unexpected_keys, result.mismatched_keys
    elif isinstance(result, tuple) and len(result) > 3 and result[0] is model:
        missing, unexpected, mismatched = result[1:4]
    else:
        return
    name = _name_in(model)
    made_up = [*missing, *(key if isinstance(key, str) else key[0] for key in mismatched)]
    if name and any(key.startswith(f"{name}.") and key.endswith("weight") for key in made_up):
        call.memory(model).update(values=_first_values(getattr(model, name)), unused=_heads_among(unexpected))


def describe(call: Call, wrapped: Any, *, in_training: bool, just_loaded: bool = False) -> Head | None:
    """Describe the model's head, or return None if it has none of a kind that is known."""
    model = next((each for each in wrapped.modules() if _name_in(each)), None)
    if model is None:
        return None
    name, loading = _name_in(model), call.memory(model)
    head = getattr(model, name)
    new = "unused" in loading and (just_loaded or _is_same(loading["values"], _first_values(head)))
    outputs = getattr(head, "out_features", None) or getattr(model.config, "num_labels", 1)
    trainable = any(each.requires_grad for each in _own_weights(head))
    return Head(name, outputs, new, in_training, trainable, loading.get("unused", ()))


def _name_in(model: Any) -> str:
    attributes = vars(model)
    if "config" not in attributes:
        return ""
    return next((name for name in (attributes.get("value_head_prefix"), *_NAMES) if name in model._modules), "")


def _own_weights(head: Any) -> list[Any]:
    """PEFT trains a copy of a head that it is to save. LoRA's matrices leave the random part as it is."""
    named = {name: each for name, each in head.named_parameters() if "lora_" not in name}
    return [each for name, each in named.items() if "modules_to_save" in name] or list(named.values())


def _first_values(head: Any) -> list[float]:
    weights = _own_weights(head)
    part = _weights.readable(weights[0]) if weights and weights[0].numel() else None  # ZeRO-3 leaves it empty
    return [] if part is None else list(part.reshape(-1)[:_VALUES].tolist())


def _is_same(before: list[float], now: list[float]) -> bool:
    """Return whether the values are equal, apart from a cast to half precision."""
    return 0 < len(before) == len(now) and all(
        abs(a - b) <= abs(a) / 100 + 1e-6 for a, b in zip(before, now, strict=True)
    )


def _heads_among(keys: Iterable[str]) -> tuple[str, ...]:
    names = {key.partition(".")[0] for key in keys} - {"lm_head"}
    return tuple(sorted(name for name in names if "head" in name or name in _NAMES))
