"""Finds every rule and every check of an event in the folders beside this module."""

import importlib
import pkgutil

from rlguard import rules
from rlguard.rules.base import Check, Rule


def find() -> tuple[dict[str, Rule], list[Check]]:
    names = [found.name for found in pkgutil.walk_packages(rules.__path__, "rlguard.rules.") if found.name != __name__]
    declared = [value for name in names for value in vars(importlib.import_module(name)).values()]
    by_name = {each.name: each for each in declared if isinstance(each, Rule)}
    return by_name, sorted((each for each in declared if isinstance(each, Check)), key=lambda check: not check.first)


RULES, CHECKS = find()
