"""Feeds the data to the framework shard by shard, and tallies what the guards report."""

import importlib
import importlib.util
import os
import random
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from rlguard.frameworks import _tables
from rlguard.preflight import columns, data
from rlguard.preflight.job import Job, Prepare
from rlguard.rules import dropped_rows, empty_dataset, identical_pair, malformed_row, no_loss_tokens
from rlguard.rules.base import Fault, listing, quoted
from rlguard.runtime import agent, policy, registry, releases
from rlguard.runtime.errors import GuardError, InputError
from rlguard.runtime.settings import Settings

SHARD = 2000
"""Rows at a time. Some releases hold a whole dataset's text in memory."""
_EXAMPLES = 5
_COUNTED = {rule.name for rule in (dropped_rows.RULE, identical_pair.RULE, no_loss_tokens.RULE)}


@dataclass
class _Tally:
    lost: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[int]] = field(default_factory=dict)
    causes: dict[str, dict[str, None]] = field(default_factory=dict)

    def add(self, fault: Fault, rows: list[int]) -> None:
        # A shard that lost every row is no empty dataset.
        rule = (dropped_rows.RULE if fault.rule is empty_dataset.RULE else fault.rule).name
        self.lost[rule] += len(rows)
        self.examples[rule] = sorted([*self.examples.get(rule, []), *rows])[:_EXAMPLES]
        self.causes.setdefault(rule, {}).update(dict.fromkeys(fault.details.get("reasons") or [fault.cause]))


def run(job: Job, progress: TextIO) -> dict[str, Any]:
    try:
        data.check_source(job.data)
    except OSError as error:
        raise InputError(f"cannot read {job.data}: {error.strerror}") from None
    if getattr(importlib.util.find_spec(job.framework), "origin", None) is None:
        raise InputError(f"{job.framework} is not installed here; run this in the environment that trains")
    # The defaults, whatever the variables say: the question is what the data loses, not what a run does about it.
    agent.start(Settings("fix", {}, None))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory(prefix="rlguard-", ignore_cleanup_errors=True) as scratch:
        try:
            return _survey(job, Path(scratch), progress)
        except ImportError as error:
            raise InputError(f"{job.framework} does not import here: {data.one_line(error)}") from None


def _survey(job: Job, scratch: Path, progress: TextIO) -> dict[str, Any]:
    from tqdm import tqdm

    table = data.load(job.data, job.split, scratch)
    roles = columns.choose(job, table.column_names)
    chats = [name for name in roles.values() if isinstance(_first(table, name), list)]
    if chats and job.framework == "openrlhf" and not job.chat_template:
        raise InputError(f"column {quoted(chats[:1])} holds lists of messages; pass --chat-template")
    tokenizer = _tokenizer(job.tokenizer, needs_template=bool(job.chat_template or chats or job.target == "verl"))
    adapter = importlib.import_module(f"rlguard.preflight.for_{job.framework}")
    prepare: Prepare = adapter.preparer(job, roles, tokenizer, scratch)

    numbers: Sequence[int] = range(len(table))
    if job.sample and job.sample < len(table):
        numbers = sorted(random.Random(job.seed).sample(numbers, job.sample))
    tallies = {length: _Tally() for length in job.lengths}
    work = len(numbers) * len(tallies)
    with tqdm(total=work, desc="rlguard check", unit="row", file=progress, delay=3, leave=False, mininterval=1) as bar:
        for start in range(0, len(numbers), SHARD):
            part = numbers[start : start + SHARD]
            with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
                # `datasets` writes its caches beside a table's file, so the shard gets a file of its own.
                shard = table.select(part).flatten_indices(cache_file_name=os.path.join(folder, "shard.arrow"))
                for length, tally in tallies.items():
                    _count(job, roles, shard, part, length, prepare, tally)
                    bar.update(len(part))

    first = tallies[job.lengths[0]]
    if first.lost[malformed_row.RULE.name] == len(numbers):
        raise InputError(f"no row of {job.data} is usable: {next(iter(first.causes[malformed_row.RULE.name]))}")
    return {
        "rows": len(numbers),
        "results": [
            {
                "max_length": length,
                "usable": len(numbers) - tally.lost.total(),
                "lost": dict(tally.lost.most_common()),
                "examples": tally.examples,
                "causes": {rule: list(causes)[:3] for rule, causes in tally.causes.items()},
            }
            for length, tally in tallies.items()
        ],
        "total_rows": len(table),
        "sampled": len(numbers) < len(table),
        "target": job.target,
        "framework": releases.label(job.framework),
        "columns": roles,
    }


def _count(
    job: Job, roles: dict[str, str], shard: Any, numbers: Sequence[int], length: int, prepare: Prepare, tally: _Tally
) -> None:
    """Malformed rows stop the framework, so it runs again without them."""
    while numbers:
        with policy.collecting() as faults:
            try:
                prepare(shard, length)
            except GuardError:
                if not faults[-1].rows:
                    raise InputError(f"{faults[-1].what}: {faults[-1].cause}") from None
            except Exception as error:
                raise InputError(_why_it_crashed(job, roles, shard, numbers, error)) from None
        statuses = [binding.status() for binding in registry.bindings_of(job.framework)]
        if failed := [each for each in statuses if each.state == "failed" and _COUNTED.intersection(each.rules)]:
            raise InputError(f"cannot count: the guard on {failed[0].target} failed: {failed[0].reason}")
        malformed = next((fault for fault in faults if fault.rule is malformed_row.RULE), None)
        counted: set[int] = set()
        for fault in [malformed] if malformed else faults:
            if rows := [row for row in fault.rows if row not in counted]:
                counted.update(rows)
                tally.add(fault, [numbers[row] for row in rows])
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
