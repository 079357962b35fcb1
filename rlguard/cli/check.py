"""Find out how much of a dataset survives a tokenizer and a length, on a CPU."""

import argparse
import json
import sys
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from rlguard.cli._quiet import silenced
from rlguard.preflight import survey
from rlguard.preflight.job import TARGETS, Job
from rlguard.rules import malformed_row
from rlguard.runtime.log import printable

_ENOUGH = Fraction(99, 100)
_BAR = 20
_COLUMNS = {
    "prompt": ("input", "prompt, if there is one; for openrlhf-sft, input"),
    "chosen": (None, "chosen"),
    "rejected": (None, "rejected"),
    "completion": ("output", "completion; for openrlhf-sft, output"),
    "text": ("messages", "messages or text (trl-sft)"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a JSON Lines, JSON, Parquet or CSV file, a saved dataset's folder, or a hub name")
    add("--for", dest="target", required=True, type=str.lower, choices=TARGETS, help="whose preparation to run")
    add("--tokenizer", required=True, metavar="NAME", help="a hub name or a folder")
    add("--max-length", required=True, type=_lengths, metavar="N[,N...]", help="the length limits to try")
    add("--chat-template", action="store_true", help="apply the tokenizer's chat template (TRL and verl do so unasked)")
    add("--max-loss", type=_share, metavar="PERCENT", help="such as 5%%; exit 1 if more is lost at any of the lengths")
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


def execute(options: argparse.Namespace) -> int:
    job = Job(
        data=options.data,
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
    )
    with silenced() as stderr:
        outcome = survey.run(job, progress=stderr)
    rows, results = outcome["rows"], outcome["results"]
    outcome["recommended_max_length"] = next(
        (result["max_length"] for result in results if Fraction(result["usable"], rows) >= _ENOUGH), None
    )
    print(json.dumps(outcome) if options.json else "\n".join(map(printable, _lines(job, outcome))))
    if options.max_loss is None:
        return 0
    over = [str(each["max_length"]) for each in results if Fraction(rows - each["usable"], rows) > options.max_loss]
    if over:
        print(
            f"rlguard check: more than {float(options.max_loss) * 100:g}% is lost at {', '.join(over)}", file=sys.stderr
        )
    return 1 if over else 0


def _lines(job: Job, outcome: dict[str, Any]) -> Iterator[str]:
    rows, results = outcome["rows"], outcome["results"]
    size = (
        f"a sample of {rows} of {outcome['total_rows']} rows (seed {job.seed})"
        if outcome["sampled"]
        else f"{rows} rows"
    )
    yield f"{job.data}: {size}, columns {', '.join(outcome['columns'].values())}"
    yield f"{job.target} on {outcome['framework']}, with {job.tokenizer}"
    yield ""
    yield f"{'length':>8}{'usable':>9}{'':<{_BAR + 13}}lost"
    for result in results:
        usable = result["usable"]
        bar = ("#" * (usable * _BAR // rows)).ljust(_BAR, ".")
        lost = ", ".join(f"{count} {rule}" for rule, count in result["lost"].items()) or "none"
        # Rounded down, so that 100% means every row.
        yield f"{result['max_length']:>8}{usable:>9}  [{bar}] {usable * 1000 // rows / 10:5.1f}%  {lost}"
    if any(result["lost"] for result in results):
        yield from ("", "Rows to look at, counted from 0:")
    for result in results:
        for rule, examples in result["examples"].items():
            yield f"  at {result['max_length']}, {rule}: {', '.join(map(str, examples))}"
            yield from (f"      {cause}" for cause in result["causes"][rule])
    if any(malformed_row.RULE.name in result["lost"] for result in results):
        yield "A guarded run stops at malformed rows. The other counts assume that you remove them."
    yield ""
    if best := outcome["recommended_max_length"]:
        yield f"The shortest of these lengths that keeps 99% is {best}."
    else:
        yield "None of these lengths keeps 99%."


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {2**31 - 1}")
    return int(text)


def _lengths(text: str) -> list[int]:
    return sorted({_positive(part) for part in text.strip(", ").split(",")})


def _share(text: str) -> Fraction:
    """A bare 0.05 could mean 5% or 0.05%, so the sign is required."""
    try:
        share = Fraction(text.strip().removesuffix("%").strip()) / 100
        if 0 <= share <= 1 and (text.strip().endswith("%") or not share):
            return share
    except (ValueError, ZeroDivisionError):
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage such as 5%")
