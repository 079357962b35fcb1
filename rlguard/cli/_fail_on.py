"""`--fail-on` turns a job's findings into an exit code."""

import argparse

from rlguard.cli._job import Job
from rlguard.cli._output import remark
from rlguard.core import settings

_ANY = "any"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fail-on",
        type=_names,
        action="extend",
        default=[],
        metavar="any|RULE,...",
        help="exit with 1 for a finding of these rules; any: for any that is not routine, or an unfinished job",
    )


def exit_code(job: Job, names: list[str]) -> int:
    """Say why the job fails, and also which of the rules had no chance to find anything."""
    findings = job.findings.values()
    found = {each.rule for each in findings if each.rule in names or (_ANY in names and not each.routine)}
    if _ANY in names and not found and job.is_unfinished:
        remark("rlguard: failing because the job has not finished, as --fail-on any asks")
        return 1
    if names and not found and (job.gaps or job.verdict_on_coverage == "no-guard-ran"):
        remark(f"rlguard: {'the record has a gap' if job.gaps else 'no guard ran'}, so --fail-on cannot be decided")
        return 2
    known = {_ANY, *found, *job.coverage.rules_checked}
    if unchecked := [name for name in dict.fromkeys(names) if name not in known]:
        remark(f"rlguard: --fail-on names {', '.join(unchecked)}, which this job never checked")
    if found:
        remark(f"rlguard: failing for {', '.join(sorted(found))}, as --fail-on asks")
    return 1 if found else 0


def _names(text: str) -> list[str]:
    try:
        words = [word for word in text.split(",") if word.strip()] or [text]
        return [_ANY if word.strip().lower() == _ANY else settings.rule_name(word) for word in words]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
