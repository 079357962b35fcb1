from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from rlguard.rules.base import Fault, Rule, counted, listing, quoted

RULE = Rule("malformed-batch", "raise", "batches", "A batch's rows do not fit together")

IsTensor = Callable[[Any], bool]


def check_for_padding(rows: Sequence[Any], is_tensor: IsTensor) -> Fault | None:
    """Rows of any length can be padded, if all are tensors of one rank, and that is at least 1."""
    if strangers := [index for index, row in enumerate(rows) if not is_tensor(row)]:
        kind = type(rows[strangers[0]]).__name__
        return _fault(rows, strangers, "are not tensors", f"row {strangers[0]} is a {kind}", "pass tensors only")
    shapes = f"the shapes are {listing([tuple(row.shape) for row in rows], 6)}"
    if scalars := [index for index, row in enumerate(rows) if row.ndim == 0]:
        return _fault(rows, scalars, "have no dimension to pad", shapes, "give each row at least one dimension")
    if odd := _minority([row.ndim for row in rows]):
        cause = f"{shapes}; row {odd[0]} is {tuple(rows[odd[0]].shape)}"
        return _fault(rows, odd, "differ from the rest in rank", cause, "give every row the same number of dimensions")
    return None


def no_pad_value(setting: str) -> Fault:
    return Fault(
        RULE, what="the pad value is None", cause="the tokenizer probably has no pad token", fix=f"set {setting}"
    )


def check_records(rows: Sequence[Any], is_tensor: IsTensor) -> Fault | None:
    """Rows can be collated if all have the same keys, and a key's tensors one shape."""
    if strangers := [index for index, row in enumerate(rows) if not isinstance(row, Mapping)]:
        cause = f"row {strangers[0]} is a {type(rows[strangers[0]]).__name__}"
        return _fault(rows, strangers, "are not dicts", cause, "make the dataset return a dict for every row")
    return check_layouts(
        [
            {
                key: f"a tensor {tuple(value.shape)}" if is_tensor(value) else "not a tensor"
                for key, value in row.items()
            }
            for row in rows
        ],
        unit="row",
    )


def check_layouts(layouts: Sequence[Mapping[str, str]], unit: str) -> Fault | None:
    """Each layout says, for one row or part, what every key holds."""
    for key in dict.fromkeys(key for layout in layouts for key in layout):
        kinds = [layout.get(key, "missing") for layout in layouts]
        odd = [index for index, kind in enumerate(kinds) if kind == "missing"] or _minority(kinds)
        if odd:
            other = next(index for index, kind in enumerate(kinds) if kind != kinds[odd[0]])
            return Fault(
                RULE,
                what=f"key {quoted([key])} differs from the rest in {len(odd)} of {counted(len(layouts), unit)}",
                where="" if unit == "row" else f"{unit} {listing(odd)}",
                rows=odd if unit == "row" else (),
                cause=f"it is {kinds[odd[0]]} in {unit} {odd[0]}, but {kinds[other]} in {unit} {other}",
                fix=f"give every {unit} that key, with the same type, and pad tensors to one shape",
                details={"key": str(key)[:40]},
            )
    return None


def unequal_in_union(keys: Sequence[str]) -> Fault:
    return Fault(
        RULE,
        what=f"the two sides of a union differ in {quoted(keys)}",
        cause="a key that both sides have must hold the same values",
        fix="remove that key from one side, or rename it",
        variant="union",
    )


def _minority(values: Sequence[Hashable]) -> list[int]:
    usual = Counter(values).most_common(1)
    return [index for index, value in enumerate(values) if value != usual[0][0]]


def _fault(rows: Sequence[Any], odd: list[int], problem: str, cause: str, fix: str) -> Fault:
    return Fault(RULE, what=f"{len(odd)} of {counted(len(rows), 'row')} {problem}", rows=odd, cause=cause, fix=fix)
