"""Records which parts a run has, and on which of them a check has really run. The report compares the two."""

from collections.abc import Mapping

from rlguard.core import settings
from rlguard.core.channel import Channel
from rlguard.core.once import Once
from rlguard.events import Part
from rlguard.output import log, record


class Coverage:
    def __init__(self, run: int, channel: Channel) -> None:
        self._run, self._channel = run, channel
        self._once = Once()
        """Its keys hold the settings, because new ones may bring a new record, which knows none of this."""

    def expect(self, trainer: str, parts: Mapping[Part, str], *, in_this_process: bool) -> None:
        """Note parts that the run has, each with the reason to give if no check ever runs on it.

        Unless they are `in_this_process`, a check in any process of the job will do.
        """
        for part, reason in parts.items():
            if self._once.is_new((settings.active, "expects", part)):
                record.write("part", run=self._run, trainer=trainer, part=part, reason=reason, local=in_this_process)

    def checked(self, parts: tuple[Part, ...], rule: str) -> None:
        """Note that the rule has judged data of these parts."""
        if self._once.is_new((settings.active, parts, rule)):
            record.write("checked", run=self._run, parts=parts, rule=rule)

    def cannot_watch(self, whose: type, reason: str, *parts: Part, is_usual: bool = False) -> None:
        """Note what is known to be out of sight. No check of the rest of those parts makes up for it.

        The user is told at once, unless it `is_usual` in a healthy run of this kind. The summary always has it.
        """
        name = full_name(whose)
        if self._once.is_new((settings.active, name, reason)):
            record.write("unwatched", trainer=name, parts=parts, reason=reason)
            if not is_usual:
                log.notice(f"{name} is only partly guarded: {reason}", self._channel)


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
