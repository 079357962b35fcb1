"""Turns an event that a user has made into those that a framework's adapter would give for the same data."""

from collections.abc import Sized
from typing import Any

from rlguard.adapters.transformers import _embeddings, _vocabulary
from rlguard.core import signals
from rlguard.events import EarlyRollouts, EngineGap, Event, FieldFailed, Rollouts, Step, Tokens

_BY_ROW = ["rewards", "groups", "lengths", "advantages", "ids", "prompt_ids", "loss_mask", "stop_reasons", "cut"]
_BY_ROW += ["source_rows", "ranks"]
_BY_NAME = ("rewards_by_function", "extra_scores")
_OBJECTS = ("model", "reference_model", "reward_models", "tokenizer")


class Unusable(Exception):
    """The event's fields do not fit together. The text holds no training data."""


def completed(event: Event, model: Any, tokenizer: Any) -> list[Event]:
    """Return the events to emit, in order. The last is the user's, with plain values and what follows from them."""
    try:
        given = {name: getattr(event, name) for name in event._given}
    except FieldFailed as error:
        signals.pass_on(error)
        raise Unusable(f"working out its {error} raised {type(error.origin).__name__}") from None
    fields = {name: each if name in _OBJECTS else _plain(each) for name, each in given.items() if each is not None}
    _check_sizes(fields)
    if isinstance(event, Rollouts):
        return _rollouts({"tokenizer": tokenizer} | fields)
    if isinstance(event, Tokens):
        return [_tokens(fields, model, fields.get("tokenizer", tokenizer))]
    if isinstance(event, Step) and "absolute_gap" in fields:
        gap = EngineGap(**{name: fields[name] for name in ("step", *EngineGap.MEASURES) if name in fields})
        return [gap, Step(**fields)]
    return [type(event)(**fields)]


def _plain(value: Any) -> Any:
    """Give tensors and arrays as Python's numbers and lists, also where they stand in a list or a dict."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, (list, tuple)):
        return tuple(map(_plain, value))
    return {name: _plain(each) for name, each in value.items()} if hasattr(value, "items") else value


def _check_sizes(fields: dict[str, Any]) -> None:
    columns = {name: fields[name] for name in _BY_ROW if name in fields}
    columns |= {f"a column of {name}": each for name in _BY_NAME for each in fields.get(name, {}).values()}
    if scalars := [name for name, each in columns.items() if not isinstance(each, Sized)]:
        raise Unusable(f"its {scalars[0]} is not a list")
    first = next(iter(columns), "")
    if other := next((name for name, each in columns.items() if len(each) != len(columns[first])), ""):
        raise Unusable(f"{first} and {other} have different numbers of rows")


def _rollouts(fields: dict[str, Any]) -> list[Event]:
    if "rewards" in fields:
        fields["rewards"] = _numbers(fields["rewards"], "rewards")
    for name in set(_BY_NAME) & fields.keys():
        fields[name] = {key: _numbers(each, name) for key, each in fields[name].items()}
    if "rewards_by_function" in fields:
        fields.setdefault("extra_scores", {})
    # The rewards are judged before the estimator, as in a framework. Without groups, each row stands alone.
    early = {"groups": range(len(fields.get("rewards", ())))} | fields | {"advantages": None}
    if "advantages" in fields:
        by_token = [each if isinstance(each, Sized) else [each] for each in fields["advantages"]]
        fields["advantages"] = [max(_numbers(each, "advantages"), key=abs, default=0.0) for each in by_token]
        fields.setdefault("any_advantage", any(fields["advantages"]))
    else:
        fields.setdefault("baseline", "group")  # whatever the estimator, tied rewards then teach nothing
    return [EarlyRollouts(**early), Rollouts(**fields)]


def _numbers(values: Any, name: str) -> list[float]:
    """Return them as floats. None stands for NaN, and a list of one number for that number."""
    try:
        flat = (each[0] if isinstance(each, (list, tuple)) and len(each) == 1 else each for each in values)
        return [float("nan" if each is None else each) for each in flat]
    except (TypeError, ValueError) as error:
        signals.pass_on(error)
        raise Unusable(f"its {name} are not one number for each row") from None


def _tokens(fields: dict[str, Any], model: Any, tokenizer: Any) -> Tokens:
    rows = [fields[name] for name in ("ids", "loss_mask") if name in fields]
    if not all(isinstance(row, Sized) for each in rows for row in each):
        raise Unusable("ids and loss_mask must hold a list for each row")
    if len(rows) == 2 and any(len(ids) != len(mask) for ids, mask in zip(*rows, strict=True)):
        raise Unusable("a row's ids and loss_mask differ in length")
    if _vocabulary.tokenizer_in(tokenizer) is None:
        return Tokens(**{"tokenizer": tokenizer} | fields)
    inner = _embeddings.innermost(model)
    known = _vocabulary.fields(tokenizer, getattr(inner, "generation_config", None))
    if inner is not None and "ids" in fields:
        import torch

        known |= _embeddings.fields(inner, tokenizer, [torch.tensor(row) for row in fields["ids"]], as_it_is=True)
    return Tokens(**known | fields)
