"""Remembers the reward keys whose gaps rlguard has filled. A worker may fill them, and the trainer average them."""

from collections.abc import Iterable

from rlguard.patch.call import Call

_FOLDER = "filled reward keys"


def note(call: Call, keys: Iterable[str]) -> None:
    for key in keys:
        if call.run.once.is_new((_FOLDER, key)):
            call.run.channel.post(f"{_FOLDER}/{key.encode().hex()}", key)


def of_the_job(call: Call) -> set[str]:
    return set(call.run.channel.read_all(_FOLDER).values())
