"""Tells whether a policy starts from its reference's weights, and whether dropout is at work in it."""

from typing import Any

from rlguard.adapters.torch import _weights
from rlguard.adapters.transformers import _embeddings

_SAMPLED = 4096
"""Values of each tensor."""


def has_the_same_weights(policy: Any, reference: Any) -> bool:
    """Without a `reference`, the policy serves as its own, with its adapter switched off or exchanged."""
    adapters: Any = next((own for each in policy.modules() if (own := vars(each).get("peft_config"))), {})
    if adapters and not ("ref" in adapters and reference is None) and not _has_a_new_adapter(policy):
        return False
    if reference is None:
        return bool(adapters)
    models = [_embeddings.innermost(each) for each in (policy, reference)]
    if None in models:
        return False
    own, others = (
        {name.replace(".base_layer", ""): each for name, each in model.named_parameters()} for model in models
    )
    pairs = [(_weights.readable(own[name]), _weights.readable(others[name])) for name in own.keys() & others.keys()]
    whole = [(one, other) for one, other in pairs if _are_comparable(one, other)]
    if not whole:  # they are sharded, each in its own way
        return bool(models[0].name_or_path) and bool(models[0].name_or_path == models[1].name_or_path)
    return len(whole) == len(pairs) and all(_are_alike(*pair) for pair in whole)


def dropout_in(model: Any) -> dict[str, float]:
    from torch.nn import Dropout

    active = [each for each in model.modules() if each.training]
    rates = {
        "layers": [each.p for each in active if isinstance(each, Dropout)],
        "attention_dropout": [
            rate for each in active if isinstance(rate := vars(each).get("attention_dropout"), float)
        ],
    }
    return {kind: max(found) for kind, found in rates.items() if any(found)}


def _has_a_new_adapter(policy: Any) -> bool:
    """LoRA starts with one of its two matrices at 0, and so changes nothing."""
    parts = [_weights.readable(each) for name, each in policy.named_parameters() if "lora_B" in name]
    return bool(parts) and all(each is not None and not each.any() for each in parts)


def _are_comparable(one: Any, other: Any) -> bool:
    return one is not None and other is not None and one.numel() > 0 and one.shape == other.shape


def _are_alike(one: Any, other: Any) -> bool:
    """One may be the other in fewer bits."""
    stride, coarser = max(one.numel() // _SAMPLED, 1), min(one, other, key=lambda each: each.element_size()).dtype
    first, second = (each.reshape(-1)[::stride].cpu().to(coarser) for each in (one, other))
    return bool(first.equal(second))
