"""Tells each rotation which checkpoints a rule has spared. Another process may rotate, so the channel has them."""

import os
import shutil

from rlguard.core import signals
from rlguard.core.channel import Channel
from rlguard.events import Saved

TOPIC = "spared"
"""Each note in this folder has a list of paths under "spared"."""
_BEFORE_A_FALL = f"{TOPIC}/before a fall"


def spare(channel: Channel, saved: Saved) -> None:
    """Keep this one until the training ends, in the place of any that was kept before."""
    channel.post(_BEFORE_A_FALL, {"spared": [saved.path, *saved.parts]})


def release(channel: Channel) -> None:
    channel.remove(_BEFORE_A_FALL)


def spared(channel: Channel) -> list[str]:
    return [path for note in channel.read_all(TOPIC).values() if note for path in note["spared"]]


def why_no_room(path: str) -> str:
    """The next save is taken to be as large as this one."""
    size = 0
    for folder, _, names in os.walk(path):
        for name in names:
            with signals.suppress(OSError):
                size += os.path.getsize(os.path.join(folder, name))
    fits = shutil.disk_usage(path).free >= size
    return "" if fits else f"the next save would not fit on the disk beside {os.path.basename(path)}"
