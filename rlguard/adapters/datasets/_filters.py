"""Sees which rows a framework's own `datasets` filter removes.

Every framework drops rows that way. Watching the call works on a warm cache, needs no second
tokenisation, and is not misled by packing or unpairing before or after it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from rlguard.adapters.datasets import _tables
from rlguard.events import Reason
from rlguard.patch import patching, wrappers

OnStreamDrop = Callable[[], object]


@dataclass
class Filtered:
    before: Any
    after: Any = None
    """None if the filter raised."""

    @functools.cached_property
    def dropped(self) -> list[int]:
        return [] if len(self.after) == len(self.before) else list((~self._survives()).nonzero()[0].tolist())

    def by_reason(self, reasons: Callable[[Any], Iterable[Reason]]) -> dict[Reason, list[int]]:
        """Group the dropped rows. `reasons` gets a table of them, and gives one for each."""
        groups: dict[Reason, list[int]] = {}
        found = reasons(self.before.select(self.dropped)) if self.dropped else ()
        for row, reason in zip(self.dropped, found, strict=False):
            groups.setdefault(reason, []).append(row)
        return groups

    def source_rows(self, rows: list[int]) -> list[int]:
        """Row numbers after the filter, as row numbers before it."""
        return list(self._survives().nonzero()[0][rows].tolist()) if rows and self.dropped else rows

    def _survives(self) -> Any:
        import numpy as np

        return np.isin(_tables.positions(self.before), _tables.positions(self.after))


def too_long(part: str, setting: str, limit: object) -> Reason:
    return Reason(f"{part} is too long for {setting}={limit}", f"raise {setting}")


def source_rows(filters: list[Filtered], rows: list[int], size: int) -> list[int]:
    """Return the user's numbers for these rows of a dataset of `size` rows, if one filter has made it."""
    known = len(filters) == 1 and filters[0].after is not None and len(filters[0].after) == size
    return filters[0].source_rows(rows) if known else rows


@dataclass
class _Watch:
    package: str
    copied_in: str
    on_stream_drop: OnStreamDrop | None
    seen: list[Filtered] = field(default_factory=list)


_watches: ContextVar[tuple[_Watch, ...]] = ContextVar("rlguard_filters", default=())


@contextlib.contextmanager
def watching(package: str, on_stream_drop: OnStreamDrop | None = None, copied_in: str = "") -> Iterator[list[Filtered]]:
    """Collect the filters that the package's own code runs inside the block. A user's filter is deliberate.

    `copied_in` names a module that holds a copy of that code.
    """
    _tap_filters()
    watch = _Watch(package, copied_in, on_stream_drop)
    token = _watches.set((*_watches.get(), watch))
    try:
        yield watch.seen
    finally:
        _watches.reset(token)


@dataclass
class _ReportingPredicate:
    predicate: Callable[..., Any]
    on_drop: OnStreamDrop

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        keep = self.predicate(*args, **kwargs)
        if not keep:
            self.on_drop()
        return keep


def _interested(function: object) -> list[_Watch]:
    home = wrappers.home(function)
    return [
        watch
        for watch in _watches.get()
        if home and (home.partition(".")[0] == watch.package or home == watch.copied_in)
    ]


@functools.cache
def _tap_filters() -> None:
    import datasets

    def tap_table(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def tapped(self: Any, *args: Any, **kwargs: Any) -> Any:
            filtered = Filtered(self)
            for watch in _interested(args[0] if args else kwargs.get("function")):
                watch.seen.append(filtered)
            filtered.after = original(self, *args, **kwargs)
            return filtered.after

        return tapped

    def tap_stream(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def tapped(self: Any, *args: Any, **kwargs: Any) -> Any:
            for watch in _interested(args[0]) if args and not kwargs.get("batched") else ():
                if watch.on_stream_drop:
                    args = (_ReportingPredicate(args[0], watch.on_stream_drop), *args[1:])
            return original(self, *args, **kwargs)

        return tapped

    patching.replace(datasets.Dataset, "filter", tap_table)
    patching.replace(datasets.IterableDataset, "filter", tap_stream)
