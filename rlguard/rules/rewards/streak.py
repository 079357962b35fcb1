"""Counts the steps in a row that have a fault."""


class Streak:
    """A step may come in several batches, and one sound batch clears it."""

    def __init__(self) -> None:
        self._length = 0
        self._step: int | None = None

    def observe(self, faulty: bool, step: int | None) -> int:
        """The streak's length if this batch has added a step to it, and otherwise 0."""
        if step is not None and self._step is not None and step < self._step:  # train() was called again
            self._length = 0
        added = faulty and (step is None or step != self._step)
        self._step = step
        self._length = self._length + added if faulty else 0
        return self._length if added else 0
