"""The mode, the per-rule actions and the log folder, from arguments and variables.

Loaded at interpreter start, so what only a rare path needs is imported there.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Mapping
    from typing import Any

MODE, RULES, LOG_DIR = VARIABLES = ("RLGUARD", "RLGUARD_RULES", "RLGUARD_LOG_DIR")
REHEARSAL = "_RLGUARD_REHEARSAL"
"""Private. `rlguard check -- COMMAND` sets it to the folder from which it reads what the command's processes saw."""
REHEARSAL_FOLDER = os.environ.get(REHEARSAL)
MODES = ("fix", "warn", "strict")
ACTIONS = ("off", "warn", "fix", "raise")
_SYNONYMS = {"1": "fix", "true": "fix", "on": "fix", "0": "off", "false": "off"}

_complaints: set[str] = set()


class Settings:
    __slots__ = ("log_dir", "mode", "rules")

    def __init__(self, mode: str, rules: dict[str, str], log_dir: str | None) -> None:
        self.mode = mode
        self.rules = rules
        self.log_dir = log_dir

    def is_on(self, rule: str) -> bool:
        return self.rules.get(rule) != "off"

    def variables(self) -> dict[str, str]:
        """The variables that give another process these settings."""
        rules = ",".join(f"{name}={action}" for name, action in sorted(self.rules.items()))
        values = {MODE: self.mode, RULES: rules, LOG_DIR: self.log_dir, REHEARSAL: REHEARSAL_FOLDER}
        return {name: value for name, value in values.items() if value}


active: Settings | None = None
"""What this process runs with. None while rlguard is off."""


def switched_off(variables: "Mapping[str, str]") -> bool:
    return _mode_word(variables.get(MODE, "")) == "off"


def parse_arguments(mode: object, rules: object, log_dir: "str | os.PathLike[str] | None") -> "dict[str, Any]":
    """The arguments that were given, checked. Raises ValueError for a bad one."""
    parsed: dict[str, Any] = {}
    if mode is not None:
        parsed["mode"] = _parse_mode(mode)
    if rules is not None:
        parsed["rules"] = _parse_rules(rules)
    if log_dir is not None:
        parsed["log_dir"] = os.fspath(log_dir)
    return parsed


def resolve(
    variables: "Mapping[str, str]",
    mode: str | None = None,
    rules: dict[str, str] | None = None,
    log_dir: str | None = None,
) -> Settings:
    """Parsed arguments over variables over defaults. A bad variable costs one line and means warn mode."""
    ambient_mode, ambient_rules = "fix", {}
    try:
        ambient_mode = _parse_mode(variables.get(MODE, "").strip() or "fix")
    except ValueError as error:
        _complain(MODE, error, mode or (ambient_mode := "warn"))
    try:
        ambient_rules = _parse_rules(variables.get(RULES, ""))
    except ValueError as error:
        _complain(RULES, error, mode or (ambient_mode := "warn"))
    folder = REHEARSAL_FOLDER or (variables.get(LOG_DIR) if log_dir is None else log_dir)
    return Settings(mode or ambient_mode, ambient_rules | (rules or {}), _absolute(folder) if folder else None)


def choose(kind: str, given: object, choices: "Collection[str]") -> str:
    """`given` as one of `choices`, or a ValueError that suggests the nearest."""
    word = str(given).strip().lower()
    if word in choices:
        return word
    import difflib

    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}."
    raise ValueError(f"unknown {kind} {given!r}; {hint}")


def _mode_word(given: object) -> str:
    word = str(given).strip().lower()
    return _SYNONYMS.get(word, word)


def _parse_mode(given: object) -> str:
    return choose("mode", _mode_word(given), (*MODES, "off"))


def _parse_rules(given: object) -> dict[str, str]:
    if isinstance(given, str):
        pairs = [entry.partition("=")[::2] for entry in given.split(",") if entry.strip()]
    elif hasattr(given, "items"):
        pairs = list(given.items())
    else:
        raise ValueError(f"rules must be a dict or a string such as 'tied-group=fix', not a {type(given).__name__}")
    if not pairs:
        return {}
    from rlguard.rules import catalogue

    return {
        choose("rule", name, catalogue.RULES): choose(f"action for {name!r}:", action, ACTIONS)
        for name, action in pairs
    }


def _absolute(folder: str) -> str | None:
    try:
        return os.path.abspath(os.path.expanduser(folder))
    except OSError:
        _say(f"rlguard: no record is kept: the working directory is gone, and {folder!r} is relative to it")
        return None


def _complain(variable: str, error: ValueError, mode: str) -> None:
    _say(f"rlguard: ignoring {variable}: {error} Running in {mode} mode.")


def _say(line: str) -> None:
    if line not in _complaints:
        _complaints.add(line)
        print(line, file=sys.stderr)
