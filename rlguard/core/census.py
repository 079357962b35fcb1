"""Counts what has become of a run's training rows."""

from collections import Counter
from types import MappingProxyType

from rlguard.events import EVAL_SET, Dataset, RowCount
from rlguard.rules.base import Fault


class Census:
    """It adds up the findings about the training set."""

    def __init__(self) -> None:
        self.removed: Counter[str] = Counter()
        """The rows that are gone from any dataset, by who removed them: "framework" or "rlguard"."""
        self.can_count = True
        """It is False if a tool drops or cuts rows out of sight."""
        self.has_the_users_numbers = True
        """It is False if the trainer gets other rows than the user's, or in another order."""
        self.has_seen_the_pairs = False
        """An adapter compares the sides of all pairs before they come into a batch."""
        self._given: int | None = None
        """It is known once an adapter has seen what the framework drops."""
        self._lost: Counter[str] = Counter()
        self._idle: dict[int, str] = {}
        """The lost rows that the framework has kept, each with the first rule that has found it."""
        self._cut: set[int] = set()
        self._complete = True

    def see(self, dataset: Dataset) -> None:
        if dataset.parts and dataset.length is not None and "dropped" in dataset._given:
            self._given = max(self._given or 0, dataset.length)

    def add(self, fault: Fault) -> None:
        if fault.fate == "restored":
            self._idle = {row: rule for row, rule in self._idle.items() if rule != fault.rule.name}
        if fault.of_dataset is None or fault.users_code or fault.where.startswith(EVAL_SET):
            return
        self._complete &= fault.of_dataset.complete
        if fault.fate == "cut":
            self._cut.update(fault.rows)
        elif fault.fate == "dropped":
            self._lost[fault.rule.name] += len(fault.rows)
        else:
            self._idle = dict.fromkeys(fault.rows, fault.rule.name) | self._idle

    def count(self, size: int | None) -> RowCount:
        """Return the counts. `size` is that of the dataset as the trainer holds it, or None for a stream."""
        lost = MappingProxyType(dict(self._lost + Counter(self._idle.values())))
        counted = (self._given is not None or size is None) and self.can_count
        return RowCount(self._given or size, lost, len(self._cut), self._complete, counted)
