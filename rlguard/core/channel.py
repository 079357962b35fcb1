"""A Channel is the one way in which the processes of a job talk to each other."""

import os
import time
from collections.abc import Sequence
from typing import Any


class Channel:
    """This channel is that of a process which is alone. The torch and Ray layers extend it to other processes.

    A note is any value that JSON can hold. Every wait has an end, so a process that fails cannot hang the others.
    """

    spans_roles = False
    """The job's processes have different roles, so one may see a fault and another its effect."""

    def __init__(self) -> None:
        self._notes: dict[str, Any] = {}

    def rank(self) -> int | None:
        return None

    def size(self) -> int:
        """Return the number of ranks."""
        return 1

    def reaches_workers(self) -> bool:
        """Return whether processes in other roles hear this one now."""
        return False

    def has_company(self) -> bool:
        return self.size() > 1 or self.reaches_workers()

    def job(self) -> str:
        """Return a name that this job's processes share, and other jobs on the machine lack."""
        return ""

    def timeout(self) -> float | None:
        """Return the seconds after which a rank that waits for the others ends the job."""
        return None

    def join(self) -> None:
        """Let the other ranks know that this one is guarded."""

    def post(self, topic: str, note: object) -> None:
        """Leave a note in the place of the topic's earlier one."""
        self._notes[topic] = note

    def read(self, topic: str) -> Any:
        """Return the topic's latest note, or None."""
        return self._notes.get(topic)

    def read_all(self, folder: str) -> dict[str, Any]:
        """Return the notes on all topics that are named `folder/something`, by topic."""
        return {topic: note for topic, note in self._notes.copy().items() if topic.rpartition("/")[0] == folder}

    def remove(self, topic: str) -> None:
        self._notes.pop(topic, None)

    def send(self, folder: str, note: object) -> None:
        """Leave a note beside the folder's others, for one process to collect."""
        self.post(f"{folder}/{time.time_ns()}-{os.urandom(8).hex()}", note)

    def collect(self, folder: str) -> list[Any]:
        """Take out the notes that have been sent to the folder, the oldest first."""
        notes = self.read_all(folder)
        for topic in notes:
            self.remove(topic)
        return [notes[topic] for topic in sorted(notes) if notes[topic] is not None]

    def is_first(self, about: str, rank_0_first: bool = True) -> bool:
        """Return True on just one of the ranks that ask about the same thing. They may wait a little for rank 0."""
        return True

    def is_first_in_the_job(self, about: str, rank_0_first: bool = True) -> bool:
        """Return True in just one process, whatever its role."""
        return self.is_first(about, rank_0_first)

    def add_up(self, about: str, numbers: Sequence[int], patience: float) -> tuple[list[int], bool]:
        """Return the sums over the ranks, and whether all gave theirs in time. All that ask get one answer."""
        return list(numbers), True

    def agree(self, on: str, patience: float) -> bool:
        """Return whether every rank asks this same question within `patience` seconds."""
        return True

    def forget(self) -> None:
        """Drop the notes that only this process holds."""
        self._notes.clear()
