"""`rlguard check -- COMMAND` runs the command up to its first optimizer step, and says what the run would do."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from rlguard.cli import _first_batch, _output, _records
from rlguard.core import children, rehearsal, settings
from rlguard.output.log import printable
from rlguard.preflight import processes
from rlguard.rules.base import counted

_OTHER_RANKS = {"step": 60.0, "stop": 3.0, "save": 3.0, "submit": 0.0}
"""Seconds for which they are awaited, once one has ended. They may be waiting for that one."""
_NO_STEP = {
    "save": "the command was about to save a model before any optimizer step, and was ended there",
    "submit": "the command hands its job to a Ray cluster, where it would train for real, and was ended first; "
    "submit `rlguard check -- COMMAND` as the job",
    "step": "the command came to an optimizer step without reaching a trainer that rlguard watches, and was ended",
}


def execute(command: Sequence[str], max_loss: Fraction | None, as_json: bool) -> int:
    chosen = settings.resolve(os.environ, mode="fix" if settings.switched_off(os.environ) else None)
    with tempfile.TemporaryDirectory(prefix="rlguard-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        (folder / rehearsal.MARKER).touch()
        own = settings.Settings(chosen.mode, chosen.rules, scratch, chosen.max_loss, plugins=chosen.plugins)
        variables = children.variables_for(own)
        with processes.running(command, variables | {settings.REHEARSAL: scratch}, 2 if as_json else 1) as child:
            code = _wait(child, folder)
        outcome = _outcome(folder, code)
        if chosen.log_dir:
            _keep_record(folder, chosen.log_dir)
    if as_json:
        print(json.dumps(outcome))
    elif outcome["result"] != "unchecked" or outcome["findings"]:
        print("\n".join(map(printable, _lines(outcome))))
    print(end="", flush=True)
    status, remark = _verdict(outcome, max_loss)
    if remark:
        _output.remark(f"rlguard check: {remark}")
    return status


def _wait(child: subprocess.Popen[bytes], folder: Path) -> int | None:
    """Return the exit code, if the command ends by itself."""
    first = None
    while (code := child.poll()) is None:
        if ends := _notes(folder, "end"):
            first = first or time.monotonic()
            patience = min(_OTHER_RANKS[end["reason"]] for end in ends)
            if len(ends) >= max(end["ranks"] for end in ends) or time.monotonic() - first >= patience:
                return None
        time.sleep(0.05)
    return code


def _notes(folder: Path, kind: str) -> list[dict[str, Any]]:
    """Return the notes of this kind, the lowest rank's first."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{kind}-*.json"))]


def _outcome(folder: Path, code: int | None) -> dict[str, Any]:
    job = _records.merge(_records.files_in(folder))
    plan, example, scores = (next(iter(_notes(folder, kind)), {}) for kind in ("plan", "example", "scores"))
    reasons, rows = {end["reason"] for end in _notes(folder, "end")}, plan.get("rows", {})
    is_counted = rows.get("counted")
    findings = sorted(job.findings.values(), key=lambda each: each.first["time"])
    if any(each.action == "raise" for each in findings):
        result, why = "stopped", None
    elif code is None and reasons == {"step"} and (plan or example):
        result, why = "ready", None
    elif code is None:
        result, why = "unchecked", next(text for reason, text in _NO_STEP.items() if reason in reasons)
    else:
        short_of = "before its trainer's first step" if plan or example else "without reaching a trainer"
        result, why = "unchecked", f"the command ended {short_of}, with exit code {code if code >= 0 else 128 - code}"
    return {
        "result": result,
        "why_unchecked": why,
        "rows_counted": is_counted,
        "rows": rows["given"] if is_counted else None,
        "lost": rows.get("lost", {}),
        "cut": rows["cut"] if is_counted else None,
        "counts_complete": is_counted and rows["complete"],
        "steps": plan.get("steps"),
        "batch_size": plan.get("batch_size"),
        "findings": [
            {"rule": each.rule, "action": each.action, "routine": each.routine, "message": each.first["message"]}
            for each in findings
        ],
        "example": example or None,
        "scores": scores or None,
        "verified": job.verified,
        "failed_guards": job.failures,
        # The run was ended before its first step, so only what is known to be out of sight counts.
        "unwatched_trainers": job.coverage.by_trainer(known_at_once=True),
    }


def _keep_record(folder: Path, log_dir: str) -> None:
    try:
        os.makedirs(log_dir, exist_ok=True)
        for path in _records.files_in(folder):
            shutil.copy(path, log_dir)
    except OSError as error:
        _output.remark(f"rlguard: cannot write in {log_dir} ({error.strerror}); no record is kept")


def _verdict(outcome: dict[str, Any], max_loss: Fraction | None) -> tuple[int, str]:
    if outcome["result"] == "stopped":
        rule = next(each["rule"] for each in outcome["findings"] if each["action"] == "raise")
        return 1, f"{rule} would stop this run"
    if outcome["result"] == "unchecked":
        return 2, outcome["why_unchecked"]
    if max_loss is not None and not outcome["rows"]:
        return 0, "--max-loss was not applied, as the number of rows is not known"
    if max_loss is not None and Fraction(sum(outcome["lost"].values()), outcome["rows"]) > max_loss:
        return 1, f"more than {float(max_loss) * 100:g}% of the rows is lost"
    return 0, ""


def _lines(outcome: dict[str, Any]) -> Iterator[str]:
    yield ""
    yield {
        "ready": "rlguard check: the command reached its first optimizer step, and was ended before it",
        "stopped": "rlguard check: a guard stopped the command before its first optimizer step",
        "unchecked": "rlguard check: the command did not reach its first optimizer step",
    }[outcome["result"]]
    if outcome["counts_complete"] is not None:
        yield f"  rows:     {_rows(outcome)}"
        size = f", of {counted(outcome['batch_size'], 'sample')} each" if outcome["batch_size"] else ""
        yield f"  steps:    {outcome['steps']}{size}" if outcome["steps"] else "  steps:    not known"
    yield f"  findings: {len(outcome['findings']) or 'none'}"
    yield from (f"  verified: {line}" for line in outcome["verified"])
    yield from (f"  partly guarded: {trainer}: {reason}" for trainer, reason in outcome["unwatched_trainers"].items())
    yield from (f"  not guarded: {target}: {reason}" for target, reason in outcome["failed_guards"].items())
    for finding in outcome["findings"]:
        yield from ("", *finding["message"].split("\n"))
    if outcome["example"]:
        yield from ("", *_first_batch.row(outcome["example"]))
    if outcome["scores"]:
        yield from ("", *_first_batch.scores(outcome["scores"]))


def _rows(outcome: dict[str, Any]) -> str:
    if not outcome["rows_counted"]:
        return "not counted, as rlguard has not seen how they were prepared"
    if outcome["rows"] is None:
        return "a stream, so not counted"
    lost, at_least = sum(outcome["lost"].values()), "" if outcome["counts_complete"] else "at least "
    rules = ", ".join(f"{count} {rule}" for rule, count in outcome["lost"].items())
    return f"{outcome['rows']} in, {lost} lost{f' ({rules})' if lost else ''}, {at_least}{outcome['cut']} cut"
