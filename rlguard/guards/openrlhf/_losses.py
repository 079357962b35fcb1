"""What each dataset lost while it was built, for the findings that come later."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from rlguard.guards._filters import Filtered


@dataclass
class Losses:
    filtered: Filtered | None = None
    identical: int = 0

    def source_rows(self, rows: list[int]) -> list[int]:
        return self.filtered.source_rows(rows) if self.filtered else rows

    def history(self) -> str:
        counts = {
            "OpenRLHF dropped {} rows": len(self.filtered.dropped) if self.filtered else 0,
            "rlguard dropped {} identical pairs": self.identical,
        }
        return " and ".join(text.format(count) for text, count in counts.items() if count)


_known: "WeakKeyDictionary[Any, Losses]" = WeakKeyDictionary()


def of(dataset: Any) -> Losses:
    try:
        return _known.setdefault(dataset, Losses())
    except TypeError:  # a list, or another dataset that no guard built
        return Losses()
