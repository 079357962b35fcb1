"""Feeds the data to the framework shard by shard, and tallies what the guards report."""

import heapq
import importlib
import os
import random
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from rlguard import agent
from rlguard.adapters.datasets import _tables
from rlguard.core import policy
from rlguard.core.errors import GuardError, InputError
from rlguard.core.settings import Settings
from rlguard.patch import registry, releases
from rlguard.preflight import columns, data, files, sorting
from rlguard.preflight.job import Job, Prepare
from rlguard.rules.base import Fault, listing, quoted
from rlguard.rules.data import dropped_rows, empty_dataset, identical_pair, malformed_row
from rlguard.rules.tokens import cut_text, no_loss_tokens, template_mismatch

SHARD = 2000
"""So many rows are prepared at a time. Some releases hold a whole dataset's text in memory."""
_EXAMPLES = 5
_COUNTED = {rule.name for rule in (cut_text.RULE, dropped_rows.RULE, identical_pair.RULE, no_loss_tokens.RULE)}


@dataclass
class _Tally:
    rules: dict[int, str] = field(default_factory=dict)
    """It names the rule of each row that is lost."""
    causes: dict[str, dict[str, None]] = field(default_factory=dict)
    fixes: dict[str, str] = field(default_factory=dict)
    """It gives the fix for each cause."""
    cut: set[int] = field(default_factory=set)
    warnings: dict[str, Fault] = field(default_factory=dict)

    def add(self, fault: Fault, numbers: Sequence[int]) -> None:
        rows = [numbers[row] for row in fault.rows if numbers[row] not in self.rules]
        if fault.fate == "cut":
            self.cut.update(rows)
        elif fault.fate in ("dropped", "useless") and rows:
            # A shard that lost every row is no empty dataset.
            rule = (dropped_rows.RULE if fault.rule is empty_dataset.RULE else fault.rule).name
            self.rules |= dict.fromkeys(rows, rule)
            self.causes.setdefault(rule, {}).update(dict.fromkeys(fault.details.get("reasons") or [fault.cause]))
            self.fixes.setdefault(fault.cause, fault.fix)
        elif fault.rule is template_mismatch.RULE:
            self.warnings.setdefault(fault.cause, fault)

    def result(self, length: int, size: int) -> dict[str, Any]:
        lost, cut = Counter(self.rules.values()), self.cut - self.rules.keys()
        return {
            "max_length": length,
            "usable": size - len(self.rules),
            "whole": size - len(self.rules) - len(cut),
            "cut": len(cut),
            "cut_examples": heapq.nsmallest(_EXAMPLES, cut),
            "lost": dict(lost.most_common()),
            "examples": {
                rule: heapq.nsmallest(_EXAMPLES, (row for row, own in self.rules.items() if own == rule))
                for rule in lost
            },
            "fixes": [self.fixes[cause] for cause in list(self.causes.get(malformed_row.RULE.name, ()))[:3]],
            "causes": {rule: list(causes)[:3] for rule, causes in self.causes.items()},
        }


def run(job: Job, progress: TextIO) -> dict[str, Any]:
    try:
        sources = files.resolve(job.sources)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or job.data}: {error.strerror}") from None
    outputs = sorting.outputs(job, sources)
    if job.package is None:
        raise InputError(f"{job.framework} is not installed here; run this in the environment that trains")
    # The defaults, whatever the variables say: the question is what the data loses, not what a run does about it.
    agent.start(Settings("fix", {}, None))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory(prefix="rlguard-", ignore_cleanup_errors=True) as scratch:
        try:
            if not (parts := data.load(sources, job.split, Path(scratch))):
                raise InputError(f"{job.data} is empty")
            sorting.refuse_lossy(outputs, parts)
            roles = columns.choose(job, parts[0].table.column_names)
            needs = data.what_a_trainer_needs(parts, columns.misspelt(job, roles))
            table = data.joined(parts, roles.values())
            outcome, rules = _survey(job, table, roles, Path(scratch), progress)
        except ImportError as error:
            raise InputError(f"{job.framework} does not import here: {data.one_line(error)}") from None
        outcome["files"] = [{"name": part.name, "rows": len(part.table)} for part in parts]
        outcome["trainer_needs"] = needs
        outcome["left_out"] = data.left_out(sources, parts)
        sorting.write(outputs, parts, table, rules)
    return outcome


def _survey(
    job: Job, table: Any, roles: dict[str, str], scratch: Path, progress: TextIO
) -> tuple[dict[str, Any], dict[int, str]]:
    """Return the outcome, and the rule of each row that is lost at the first length."""
    from tqdm import tqdm

    chats = [name for name in roles.values() if isinstance(_first(table, name), list)]
    if chats and job.framework == "openrlhf" and not job.chat_template:
        raise InputError(f"column {quoted(chats[:1])} holds lists of messages; pass --chat-template")
    needs_template = bool(job.chat_template or chats or job.framework in ("verl", "skyrl"))
    adapter = importlib.import_module(f"rlguard.preflight.for_{job.framework}")
    prepare: Prepare = adapter.preparer(job, roles, _tokenizer(job.tokenizer, needs_template), scratch)

    numbers: Sequence[int] = range(len(table))
    if job.sample and job.sample < len(table):
        numbers = sorted(random.Random(job.seed).sample(numbers, job.sample))
    # It changes no count, and in a CSV it is text.
    rows = table.remove_columns(["margin"] if "margin" in table.column_names and "margin" not in roles.values() else [])
    tallies = {length: _Tally() for length in job.lengths}
    work = len(numbers) * len(tallies)
    with tqdm(total=work, desc="rlguard check", unit="row", file=progress, delay=3, leave=False, mininterval=1) as bar:
        for part in _shards(numbers):
            with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
                # `datasets` writes its caches beside a table's file, so the shard gets a file of its own.
                shard = rows.select(part).flatten_indices(cache_file_name=os.path.join(folder, "shard.arrow"))
                for length, tally in tallies.items():
                    _count(job, roles, shard, part, length, prepare, tally)
                    bar.update(len(part))

    first = tallies[job.lengths[0]]
    if list(first.rules.values()).count(malformed_row.RULE.name) == len(numbers):
        cause = next(iter(first.causes[malformed_row.RULE.name]))
        raise InputError(f"no row of {job.data} is usable: {cause}; {first.fixes[cause]}")
    warnings = {cause: fault for tally in tallies.values() for cause, fault in tally.warnings.items()}
    outcome = {
        "rows": len(numbers),
        "results": [tally.result(length, len(numbers)) for length, tally in tallies.items()],
        "total_rows": len(table),
        "sampled": len(numbers) < len(table),
        "target": job.target,
        "framework": releases.label(job.package or ""),
        "columns": roles,
        "warnings": [{"rule": each.rule.name, "cause": each.cause, "fix": each.fix} for each in warnings.values()],
        "length_applies": getattr(adapter, "has_limit", lambda _: True)(job),
    }
    return outcome, first.rules


def _shards(numbers: Sequence[int]) -> list[Sequence[int]]:
    """Split the rows evenly, as verl's older SFT dataset crashes on a single row."""
    size, count = len(numbers), -(-len(numbers) // SHARD)
    return [numbers[size * at // count : size * (at + 1) // count] for at in range(count)]


def _count(
    job: Job, roles: dict[str, str], shard: Any, numbers: Sequence[int], length: int, prepare: Prepare, tally: _Tally
) -> None:
    """Malformed rows stop the framework, so it runs again without them."""
    while numbers:
        with policy.collecting() as faults:
            try:
                faults += prepare(shard, length)
            except GuardError:
                stop = faults[-1]
                if not stop.rows or not (stop.fate or stop.rule is empty_dataset.RULE):
                    raise InputError(f"{stop.what}: {stop.cause}; {stop.fix}") from None
            except Exception as error:
                raise InputError(_why_it_crashed(job, roles, shard, numbers, error)) from None
        statuses = [binding.status() for binding in registry.bindings_of(job.package or "")]
        if failed := [each for each in statuses if each.state == "failed" and _COUNTED.intersection(each.rules)]:
            raise InputError(f"cannot count: the guard on {failed[0].target} failed: {failed[0].reason}")
        malformed = next((fault for fault in faults if fault.rule is malformed_row.RULE and fault.rows), None)
        for fault in [malformed] if malformed else faults:
            tally.add(fault, numbers)
        if not malformed:
            return
        rest = _tables.without(len(numbers), malformed.rows)
        shard, numbers = shard.select(rest), [numbers[row] for row in rest]


def _why_it_crashed(job: Job, roles: dict[str, str], shard: Any, numbers: Sequence[int], error: Exception) -> str:
    for name in roles.values():
        if nulls := [numbers[row] for row in _tables.null_rows(shard, name)]:
            return f"{job.framework} crashes on this data: column {quoted([name])} is null in row {listing(nulls)}"
    return f"{job.framework} crashes on rows {numbers[0]} to {numbers[-1]}: {data.one_line(error)}"


def _first(table: Any, column: str) -> Any:
    return next((cell for cell in _tables.cells(table, column) if cell is not None), None)


def _tokenizer(name: str, needs_template: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"cannot load the tokenizer {name}: {data.one_line(error)}") from None
    if needs_template and not tokenizer.chat_template:
        raise InputError(f"the tokenizer {name} has no chat template; use that of an instruct model")
    if tokenizer.eos_token is None:
        raise InputError(f"the tokenizer {name} has no EOS token, which the trainers need")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer
