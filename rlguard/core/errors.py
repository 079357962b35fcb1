"""rlguard raises these exceptions."""

import re


class GuardError(ValueError):
    """A fault that stops the run. `rule` names the rule."""

    __module__ = "rlguard"

    def __init__(self, message: str = "", *, rule: str | None = None) -> None:
        super().__init__(message)
        # A DataLoader rebuilds its worker's exception from the text alone.
        named = re.search(r"rlguard\[([a-z0-9_./-]+)\]", str(message))
        self.rule = rule or (named[1] if named else None)


class InputError(Exception):
    """A command cannot use what it was given. The message is one line for the user."""
