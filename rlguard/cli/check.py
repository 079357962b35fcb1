"""Check a training command up to its first step, or find out how much of a dataset survives a length."""

import argparse
from fractions import Fraction

from rlguard.cli import _check_command, _check_file
from rlguard.core import settings
from rlguard.core.errors import InputError
from rlguard.preflight.job import TARGETS, Job

_FOR_COMMANDS = ("command", "max_loss", "json")
_COLUMNS = {
    "prompt": ("input", "prompt, if there is one; for OpenRLHF's sft and ppo, input"),
    "chosen": (None, "chosen"),
    "rejected": (None, "rejected"),
    "completion": ("output", "completion; for openrlhf-sft, output"),
    "label": (None, "label (trl-kto)"),
    "text": ("messages", "messages or text (trl-sft, verl-sft)"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "rlguard check [--max-loss PERCENT] [--json] -- COMMAND...\n"
        "       rlguard check DATA... --for TARGET --tokenizer NAME --max-length N[,N...] [options]"
    )
    parser.set_defaults(parser=parser, command=None)
    add = parser.add_argument
    add("data", nargs="*", metavar="DATA", help="JSON Lines, JSON, Parquet or CSV files, globs, folders, or a hub name")
    add("--for", dest="target", type=str.lower, choices=TARGETS, help="whose preparation to run")
    add("--tokenizer", metavar="NAME", help="a hub name or a folder")
    add("--max-length", type=_lengths, metavar="N[,N...]", help="the length limits to try")
    add("--chat-template", action="store_true", help="apply the tokenizer's chat template (only OpenRLHF needs this)")
    add("--max-loss", type=_share, metavar="PERCENT", help="such as 5%%; exit 1 if more is lost at any of the lengths")
    add("--keep", metavar="FILE", help="write the usable rows here")
    add("--rejects", metavar="FILE", help="write the other rows here, each with its rule")
    add("--sample", type=_positive, metavar="N", help="check N random rows")
    add("--seed", type=int, default=0, help="for --sample; default: 0")
    add("--split", default="train", help="for a folder or hub name with splits; default: train")
    add("--json", action="store_true", help="print JSON")
    columns = parser.add_argument_group("columns")
    for role, (alias, default) in _COLUMNS.items():
        flags = [f"--{name}-key" for name in (role, alias) if name]
        columns.add_argument(*flags, dest=role, metavar="NAME", help=f"default: {default}")
    openrlhf = parser.add_argument_group("OpenRLHF")
    openrlhf.add_argument("--input-template", metavar="TEXT", help="as in OpenRLHF, with its default")
    openrlhf.add_argument("--multiturn", action="store_true", help="as in train_sft")


def parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """What follows `--` is a command, unless --for shows that it names files."""
    end = arguments.index("--") if arguments[:1] == ["check"] and "--" in arguments else None
    if end is not None and not (options := parser.parse_args(arguments[:end])).target:
        options.command = arguments[end + 1 :]
        return options
    return parser.parse_args(arguments)


def execute(options: argparse.Namespace) -> int:
    if options.command is not None:
        if not options.command:
            raise InputError("no command; try `rlguard check -- python train.py`")
        blank = vars(options.parser.parse_args([]))
        if any(value != blank.get(name, value) for name, value in vars(options).items() if name not in _FOR_COMMANDS):
            raise InputError("a command has its own settings, so only --max-loss and --json go before the --")
        return _check_command.execute(options.command, options.max_loss, options.json)
    needed = {"DATA": options.data, "--for": options.target, "--tokenizer": options.tokenizer}
    if lacking := [name for name, given in (needed | {"--max-length": options.max_length}).items() if not given]:
        options.parser.error(f"the following arguments are required: {', '.join(lacking)}; or give -- COMMAND")
    job = Job(
        sources=options.data,
        target=options.target,
        tokenizer=options.tokenizer,
        lengths=options.max_length,
        columns={role: getattr(options, role) for role in _COLUMNS if getattr(options, role)},
        chat_template=options.chat_template,
        split=options.split,
        sample=options.sample,
        seed=options.seed,
        input_template=options.input_template,
        multiturn=options.multiturn,
        keep=options.keep,
        rejects=options.rejects,
    )
    return _check_file.execute(job, options.max_loss, options.json)


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {2**31 - 1}")
    return int(text)


def _lengths(text: str) -> list[int]:
    return sorted({_positive(part) for part in text.strip(", ").split(",")})


def _share(text: str) -> Fraction:
    try:
        return settings.share(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
