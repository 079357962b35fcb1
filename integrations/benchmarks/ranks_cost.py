"""Times `rlguard report` on the record of 1,000 ranks, against ten times that of 100."""

import tempfile

from integrations.benchmarks.ratios import compare
from rlguard.cli import _records, _summary
from tests.clocked import write_ranks


def reporting(folder, times):
    return lambda: [_summary.as_text(_records.merge(_records.files_in(folder)), messages=True) for _ in range(times)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as few, tempfile.TemporaryDirectory() as many:
        write_ranks(few, 100), write_ranks(many, 1000)
        compare("report, 1,000 ranks against 10 x 100", reporting(few, 10), reporting(many, 1), target=1.1, rounds=20)
