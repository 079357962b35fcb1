"""Remembers the last sound checkpoint of a run, and tells each rotation which one to spare.

A rule decides on that. The note then lies in the channel, because a framework may rotate in another process.
"""

import os
import shutil
from collections.abc import Mapping
from typing import Any

from rlguard.core import signals
from rlguard.core.channel import Channel
from rlguard.core.run import Run
from rlguard.events import Checkpoint
from rlguard.rules.lifecycle import bad_checkpoint
from rlguard.rules.repairs import Remedy

_TOPIC = "unsound"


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
                run.channel.remove(f"{_TOPIC}/{self._role}")
                self._has_a_note = False
            run.emit(Checkpoint(**fields), place)
            return
        if rotates and self.last_sound not in ("", path) and os.path.isdir(self.last_sound):
            fields |= {"last_sound": os.path.basename(self.last_sound), "held_back": self._why_no_room()}
        is_spared = run.emit(Checkpoint(**fields), place, {Remedy.SPARE: lambda _: []})
        run.channel.post(f"{_TOPIC}/{self._role}", {"path": path, "spared": self.last_sound if is_spared else ""})
        self._has_a_note = True

    def _why_no_room(self) -> str:
        """The next save is taken to be as large as the last sound one."""
        size = 0
        for folder, _, names in os.walk(self.last_sound):
            for name in names:
                with signals.suppress(OSError):
                    size += os.path.getsize(os.path.join(folder, name))
        fits = shutil.disk_usage(self.last_sound).free >= size
        return "" if fits else f"the next save would not fit on the disk beside {os.path.basename(self.last_sound)}"


def is_sound(fields: Mapping[str, Any]) -> bool:
    return bad_checkpoint.flaw(Checkpoint(**fields)) is None


def is_unsound(channel: Channel, path: str) -> bool:
    """The first rank hears of it in time, and a checkpoint is complete only if it is for all."""
    return not channel.rank() and any(_lies_in(note["path"], path) for note in _notes(channel))


def spared(channel: Channel) -> list[str]:
    return [note["spared"] for note in _notes(channel) if note["spared"]]


def is_among(path: str, folders: list[str]) -> bool:
    """Return whether the path is one of these checkpoints, or a part of one."""
    return any(_lies_in(path, folder) for folder in folders)


def _notes(channel: Channel) -> list[dict[str, str]]:
    return [note for note in channel.read_all(_TOPIC).values() if note]


def _lies_in(path: str, folder: str) -> bool:
    return (os.path.abspath(path) + os.sep).startswith(os.path.abspath(folder) + os.sep)
