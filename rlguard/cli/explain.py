"""List the rules, or explain one."""

import argparse
import contextlib
import os
import sys
import textwrap
from pathlib import Path

from rlguard import rules
from rlguard.core import own_rules, plugins, settings
from rlguard.core.errors import InputError
from rlguard.output.log import printable
from rlguard.rules.base import Rule
from rlguard.rules.catalogue import RULES


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rule", nargs="?", metavar="RULE", help="a rule's name, such as identical-pair")


def execute(options: argparse.Namespace) -> int:
    own = _own_rules()
    if options.rule is None:
        width = max(map(len, [*RULES, *own])) + 2
        for rule in (*RULES.values(), *(each[0].rule for each in own.values())):
            print(printable(f"{rule.name:<{width}}{rule.default:<7}{rule.summary}"))
        return 0
    try:
        name = settings.choose("rule", options.rule, [*RULES, *own])
    except ValueError as error:
        hint = " A rule of your own needs its plug-in, as in RLGUARD_PLUGINS=rules.py." if "/" in options.rule else ""
        raise InputError(f"{error}{hint}") from None
    if name in own:
        for each in own[name]:
            head = [
                f"{name}: declared by {each.origin}",
                f"Event: {each.event.__name__}",
                f"Default action: {each.rule.default}",
            ]
            print("\n".join(map(printable, [*head, "", *(each.text or "It has no docstring.").splitlines()])))
        return 0
    rule = RULES[name]
    print(f"{rule.name}: {rule.summary}\nDefault action: {rule.default}")
    for heading, text in sections(rule).items():
        print(f"\n{heading}")
        for item in text.replace("\n- ", "\n\n- ").split("\n\n"):
            indent = "    " if item.startswith("- ") else "  "
            words = " ".join(item.split())
            print(textwrap.fill(words, 100, initial_indent="  ", subsequent_indent=indent, break_on_hyphens=False))
    return 0


def _own_rules() -> dict[str, list[own_rules.OwnRule]]:
    """A module is also looked for in the working directory, as a training script there would find it."""
    named = settings.resolve({settings.PLUGINS: os.environ.get(settings.PLUGINS, "")})
    found: dict[str, list[own_rules.OwnRule]] = {}
    before, settings.active = settings.active, settings.Settings("warn", {}, None, plugins=named.plugins)
    path, sys.path = sys.path, [*sys.path, ""]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            plugins.load()
        for each in own_rules.in_use():
            found.setdefault(each.name, []).append(each)
    finally:
        settings.active, sys.path = before, path
    return found


def sections(rule: Rule) -> dict[str, str]:
    """Return the rule's page by its headings. docs/rules.md is made from the same text."""
    (page,) = Path(rules.__file__).parent.glob(f"*/{rule.name.replace('-', '_')}.md")
    parts = (part.partition("\n") for part in f"\n{page.read_text(encoding='utf-8')}".split("\n## ")[1:])
    return {heading: text.strip() for heading, _, text in parts}
