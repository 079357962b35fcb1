"""`rlguard check FILE` says how much of a dataset survives a tokenizer and a length."""

import json
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from rlguard.cli._output import remark
from rlguard.cli._quiet import silenced
from rlguard.output.log import printable
from rlguard.preflight import survey
from rlguard.preflight.job import Job
from rlguard.rules.base import counted, listing
from rlguard.rules.data import malformed_row

_ENOUGH = Fraction(99, 100)
_BAR = 20


def execute(job: Job, max_loss: Fraction | None, as_json: bool) -> int:
    with silenced() as stderr:
        outcome = survey.run(job, progress=stderr)
    rows, results = outcome["rows"], outcome["results"]
    outcome["recommended_max_length"] = next(
        (result["max_length"] for result in results if Fraction(result["whole"], rows) >= _ENOUGH), None
    )
    print(json.dumps(outcome) if as_json else "\n".join(map(printable, _lines(job, outcome))))
    if max_loss is None:
        return 0
    over = [str(each["max_length"]) for each in results if Fraction(rows - each["usable"], rows) > max_loss]
    if over:
        remark(f"rlguard check: more than {float(max_loss) * 100:g}% is lost at {', '.join(over)}")
    return 1 if over else 0


def _lines(job: Job, outcome: dict[str, Any]) -> Iterator[str]:
    rows, results = outcome["rows"], outcome["results"]
    size = (
        f"a sample of {rows} of {outcome['total_rows']} rows (seed {job.seed})"
        if outcome["sampled"]
        else f"{rows} rows"
    )
    yield f"{job.data}: {size}, columns {', '.join(outcome['columns'].values())}"
    if len(files := outcome["files"]) > 1:
        yield "read in this order: " + listing([f"{each['name']} ({each['rows']})" for each in files], shown=8)
    if outcome["left_out"]:
        yield f"left out, as empty or of another split or format: {listing(outcome['left_out'], shown=8)}"
    if outcome["trainer_needs"]:
        yield f"before you train on it: {outcome['trainer_needs']}"
    yield f"{job.target} on {outcome['framework']}, with {job.tokenizer}"
    yield ""
    yield f"{'length':>8}{'usable':>9}{'':<{_BAR + 11}}{'cut':>7}  lost"
    for result in results:
        usable = result["usable"]
        bar = ("#" * (usable * _BAR // rows)).ljust(_BAR, ".")
        lost = ", ".join(f"{count} {rule}" for rule, count in result["lost"].items()) or "none"
        # Rounded down, so that 100% means every row.
        share = usable * 1000 // rows / 10
        yield f"{result['max_length']:>8}{usable:>9}  [{bar}] {share:5.1f}%{result['cut']:>7}  {lost}"
    if any(result["lost"] or result["cut"] for result in results):
        yield from ("", "Rows to look at, counted from 0:")
    for result in results:
        for rule, examples in result["examples"].items():
            yield f"  at {result['max_length']}, {rule}: {', '.join(map(str, examples))}"
            yield from (f"      {cause}" for cause in result["causes"][rule])
            yield from (
                f"      fix: {fix}" for fix in dict.fromkeys(result["fixes"]) if rule == malformed_row.RULE.name
            )
        if result["cut"]:
            yield f"  at {result['max_length']}, cut: {', '.join(map(str, result['cut_examples']))}"
    if any(malformed_row.RULE.name in result["lost"] for result in results):
        yield "The other counts assume that you remove the malformed rows."
    for warning in outcome["warnings"]:
        yield from ("", f"{warning['rule']}: {warning['cause']}", f"  fix: {warning['fix']}")
    yield ""
    for name, count in ((job.keep, results[0]["usable"]), (job.rejects, rows - results[0]["usable"])):
        if name is not None:
            yield f"Wrote {counted(count, 'row')} to {name}."
    if not outcome["length_applies"]:
        yield f"{outcome['framework']} has no limit on prompts, so the length changes nothing."
    elif best := outcome["recommended_max_length"]:
        yield f"The shortest of these lengths that keeps 99% whole is {best}."
    else:
        yield "None of these lengths keeps 99% whole."
