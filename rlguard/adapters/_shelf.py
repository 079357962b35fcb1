"""Remembers the last sound checkpoint of a run, and spares it while a rule finds the newest unsound."""

import os
from collections.abc import Mapping
from typing import Any

from rlguard.core import sparing
from rlguard.core.channel import Channel
from rlguard.core.run import Run
from rlguard.events import Checkpoint
from rlguard.rules.lifecycle import bad_checkpoint
from rlguard.rules.repairs import Remedy


class Shelf:
    def __init__(self, role: str, last_sound: str) -> None:
        self.last_sound = last_sound
        self._role, self._has_a_note = role, True  # an earlier trainer may have left one

    @classmethod
    def kept_in(cls, memory: dict[str, Any], role: str = "", resumed: tuple[int, str] | None = None) -> "Shelf":
        """Until its first save, a run's last sound checkpoint is that from which it has `resumed`."""
        shelf: Shelf = memory.setdefault(f"shelf {role}", cls(role, resumed[1] if resumed else ""))
        return shelf

    def judge(self, run: Run, place: str, path: str, fields: Mapping[str, Any], *, rotates: bool) -> None:
        """Have the rules judge the newest checkpoint. Call this before the framework `rotates` the older ones out."""
        fields = {"name": os.path.basename(path), "role": self._role, **fields}
        if is_sound(fields):
            self.last_sound = path
            if self._has_a_note:
                run.channel.remove(f"{sparing.TOPIC}/unsound {self._role}")
                self._has_a_note = False
            run.emit(Checkpoint(**fields), place)
            return
        if rotates and self.last_sound not in ("", path) and os.path.isdir(self.last_sound):
            fields |= {
                "last_sound": os.path.basename(self.last_sound),
                "held_back": sparing.why_no_room(self.last_sound),
            }
        is_spared = run.emit(Checkpoint(**fields), place, {Remedy.SPARE: lambda _: []})
        run.channel.post(
            f"{sparing.TOPIC}/unsound {self._role}", {"path": path, "spared": [self.last_sound] if is_spared else []}
        )
        self._has_a_note = True


def is_sound(fields: Mapping[str, Any]) -> bool:
    return bad_checkpoint.flaw(Checkpoint(**fields)) is None


def is_unsound(channel: Channel, path: str) -> bool:
    """The first rank hears of it in time, and a checkpoint is complete only if it is for all."""
    notes = () if channel.rank() else channel.read_all(sparing.TOPIC).values()
    return any(note and "path" in note and _lies_in(note["path"], path) for note in notes)


def is_among(path: str, folders: list[str]) -> bool:
    """Return whether the path is one of these checkpoints, or a part of one."""
    return any(_lies_in(path, folder) for folder in folders)


def _lies_in(path: str, folder: str) -> bool:
    return (os.path.abspath(path) + os.sep).startswith(os.path.abspath(folder) + os.sep)
