"""Works out the settings from arguments and variables.

Loaded at interpreter start, so what only a rare path needs is imported there.
"""

import os
import sys

from rlguard.core import once

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Mapping
    from fractions import Fraction
    from typing import Any

MODE, RULES, LOG_DIR = "RLGUARD", "RLGUARD_RULES", "RLGUARD_LOG_DIR"
MAX_LOSS, EVIDENCE, PLUGINS = "RLGUARD_MAX_LOSS", "RLGUARD_EVIDENCE", "RLGUARD_PLUGINS"
STALL_AFTER = "RLGUARD_STALL_AFTER"
VARIABLES = (MODE, RULES, LOG_DIR, MAX_LOSS, EVIDENCE, PLUGINS, STALL_AFTER)
REHEARSAL = "_RLGUARD_REHEARSAL"
"""Private. `rlguard check -- COMMAND` sets it to the folder from which it reads what the command's processes saw."""
REHEARSAL_FOLDER = os.environ.get(REHEARSAL)
MODES = ("fix", "warn", "strict")
ACTIONS = ("off", "warn", "fix", "raise")
_SYNONYMS = {"1": "fix", "true": "fix", "on": "fix", "0": "off", "false": "off"}
_SWITCH = dict.fromkeys(("1", "true", "on", "yes"), True) | dict.fromkeys(("0", "false", "off", "no"), False)
_COMMA = "%2C"
"""Stands for one in a plug-in's path, as in the folders that Hydra makes."""


class Settings:
    __slots__ = ("evidence", "log_dir", "max_loss", "mode", "plugins", "rules", "stall_seconds")

    def __init__(
        self,
        mode: str,
        rules: dict[str, str],
        log_dir: str | None,
        max_loss: str | None = None,
        evidence: bool = False,
        plugins: tuple[str, ...] = (),
        stall_after: float | None = None,
    ) -> None:
        self.mode = mode
        self.rules = rules
        self.log_dir = log_dir
        self.max_loss = max_loss
        self.evidence = evidence
        self.plugins = plugins
        self.stall_seconds = stall_after

    def is_on(self, rule: str) -> bool:
        return self.rules.get(rule) != "off"

    def variables(self) -> dict[str, str]:
        """Return the variables that give another process these settings."""
        values = {
            MODE: self.mode,
            RULES: ",".join(f"{name}={action}" for name, action in sorted(self.rules.items())),
            LOG_DIR: self.log_dir,
            MAX_LOSS: self.max_loss,
            EVIDENCE: "1" if self.evidence else "",
            PLUGINS: ",".join(each.replace(",", _COMMA) for each in self.plugins),
            STALL_AFTER: f"{self.stall_seconds}s" if self.stall_seconds else "",
            REHEARSAL: REHEARSAL_FOLDER,
        }
        return {name: value for name, value in values.items() if value}


active: Settings | None = None
"""What this process runs with. None while rlguard is off."""


def switched_off(variables: "Mapping[str, str]") -> bool:
    return _mode_word(variables.get(MODE, "")) == "off"


def parse_arguments(**given: "Any") -> "dict[str, Any]":
    """Check and return the arguments that were given. A bad one raises ValueError."""
    return {name: _PARSERS[name](value) for name, value in given.items() if value is not None}


def resolve(variables: "Mapping[str, str]", **arguments: "Any") -> Settings:
    """Let arguments beat variables, and those the defaults. A bad variable costs one line and means warn mode."""
    given = {name: value for name, value in arguments.items() if value is not None}
    ambient: dict[str, Any] = {"mode": "fix", "rules": {}, "log_dir": None, "plugins": ()}
    for variable, name in zip(VARIABLES, _PARSERS, strict=True):
        try:
            if variables.get(variable, "").strip():
                ambient[name] = _PARSERS[name](variables[variable])
        except ValueError as error:
            ambient["mode"] = "warn"
            _say(f"rlguard: ignoring {variable}: {error} Running in {given.get('mode', 'warn')} mode.")
    chosen = Settings(**ambient | given)
    chosen.rules = ambient["rules"] | given.get("rules", {})
    chosen.plugins = tuple(dict.fromkeys([*ambient["plugins"], *given.get("plugins", ())]))
    folder = REHEARSAL_FOLDER or chosen.log_dir
    chosen.log_dir = _absolute(folder) if folder else None
    return chosen


def share(text: str) -> "Fraction":
    """A bare 0.05 could mean 5% or 0.05%, so the sign is required."""
    from fractions import Fraction

    try:
        part = Fraction(text.strip().removesuffix("%").strip()) / 100
        if 0 <= part <= 1 and (text.strip().endswith("%") or not part):
            return part
    except (ValueError, ZeroDivisionError):
        pass
    raise ValueError(f"{text!r} is not a percentage such as 5%.")


def rule_name(given: object) -> str:
    """A name with a prefix is taken on trust, as its plug-in may be loaded only in the workers."""
    if "/" in str(given):
        return str(given).strip().lower()
    from rlguard.rules import catalogue

    return choose("rule", given, catalogue.RULES)


def is_path(plugin: str) -> bool:
    return plugin.lower().endswith(".py") or os.sep in plugin


def choose(kind: str, given: object, choices: "Collection[str]") -> str:
    """Return `given` as one of `choices`, or a ValueError that suggests the nearest."""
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
    return {rule_name(name): choose(f"action for {name!r}:", action, ACTIONS) for name, action in pairs}


def _parse_max_loss(given: object) -> str:
    share(str(given))
    return str(given).strip()


def _parse_evidence(given: object) -> bool:
    return _SWITCH[choose("value for evidence", given, _SWITCH)]


def _parse_stall_after(given: object) -> float:
    """Return seconds. A bare 20 could mean seconds or minutes, so a text needs its unit."""
    import re

    part = r"\s*(\d+\.?\d*|\.\d+)\s*(h|hr|hours?|m|min|minutes?|s|sec|seconds?)(?![a-z])\s*"
    text = f"{given:f}s" if type(given) in (int, float) else str(given).lower()
    parts = re.findall(part, text) if re.fullmatch(f"(?:{part})+", text) else []
    seconds: float = sum(float(number) * {"h": 3600, "m": 60, "s": 1}[unit[0]] for number, unit in parts)
    if not 0.001 <= seconds < 1e9:
        raise ValueError(f"{given!r} is not a time such as 90s, 20m or 2h.")
    return seconds


def _parse_plugins(given: "Any") -> tuple[str, ...]:
    """Paths become absolute, as Hydra and Ray change the working directory."""
    if isinstance(given, str):
        given = [each.replace(_COMMA, ",") for each in given.split(",")]
    try:
        names = [os.fspath(each).strip() for each in ([given] if isinstance(given, os.PathLike) else given)]
        return tuple(os.path.abspath(os.path.expanduser(each)) if is_path(each) else each for each in names if each)
    except TypeError:
        raise ValueError("plugins must be module names or .py paths, in a list or separated by commas.") from None
    except OSError:
        raise ValueError("the working directory is gone, and a plug-in's path is relative to it.") from None


_PARSERS: "dict[str, Callable[[Any], object]]" = {
    "mode": _parse_mode,
    "rules": _parse_rules,
    "log_dir": os.fspath,
    "max_loss": _parse_max_loss,
    "evidence": _parse_evidence,
    "plugins": _parse_plugins,
    "stall_after": _parse_stall_after,
}
"""In the order of VARIABLES."""


def _absolute(folder: str) -> str | None:
    try:
        return os.path.abspath(os.path.expanduser(folder))
    except OSError:
        _say(f"rlguard: no record is kept: the working directory is gone, and {folder!r} is relative to it")
        return None


def _say(line: str) -> None:
    if once.IN_THIS_PROCESS.is_new(line):
        try:
            sys.stderr.write(f"{line}\n")
        except (OSError, AttributeError):  # a closed or full stderr must not end the interpreter
            return
