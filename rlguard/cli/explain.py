"""List the rules, or explain one."""

import argparse
import textwrap

from rlguard.rules.base import Rule
from rlguard.rules.catalogue import RULES
from rlguard.runtime import settings
from rlguard.runtime.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rule", nargs="?", metavar="RULE", help="a rule's name, such as identical-pair")


def execute(options: argparse.Namespace) -> int:
    if options.rule is None:
        for rule in RULES.values():
            print(f"{rule.name:<19}{rule.default:<7}{rule.summary}")
        return 0
    try:
        rule = RULES[settings.choose("rule", options.rule, RULES)]
    except ValueError as error:
        raise InputError(str(error)) from None
    print(f"{rule.name}: {rule.summary}\nDefault action: {rule.default}")
    for heading, text in sections(rule).items():
        print(f"\n{heading}\n{textwrap.indent(textwrap.fill(text, 98, break_on_hyphens=False), '  ')}")
    return 0


def sections(rule: Rule) -> dict[str, str]:
    """Also the text of docs/rules.md."""
    return {
        "What goes wrong": rule.problem,
        "Why it matters": rule.harm,
        "What rlguard does": rule.response,
        "What to change": rule.advice,
        "Upstream report": " and ".join(rule.reports) or "None known.",
    }
