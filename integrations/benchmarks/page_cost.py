"""Measures the record of a million steps, and times its page against that of a thousand."""

import random
import tempfile
import time
from pathlib import Path

import rlguard
from rlguard import cli
from rlguard.core import past
from rlguard.rules import curves

_NOISY = (curves.REWARD, "reward/right", "reward/format", curves.LENGTH, curves.AT_LIMIT, curves.ENTROPY, curves.GAP)


def record(folder, steps):
    draw = random.Random(0).random
    rlguard.install(log_dir=folder)
    with rlguard.Run() as run:
        for step in range(1, steps + 1):
            norm = 1e4 if step == steps // 3 else 1 + draw()
            run.emit(rlguard.Step(step=step, loss=draw(), gradient_norm=norm, learning_rate=1e-5 * (1 - step / steps)))
            past.trainings[-1].add(step, {name: step / steps + draw() for name in _NOISY})
    rlguard.uninstall()
    return sum(path.stat().st_size for path in Path(folder).iterdir())


def page(folder):
    began = time.perf_counter()
    assert cli.main(["report", folder, "--html", f"{folder}/run.html"]) == 0
    return time.perf_counter() - began, Path(folder, "run.html").stat().st_size


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as short, tempfile.TemporaryDirectory() as long:
        record(short, 1000)
        print(f"the record of a million steps: {record(long, 1_000_000) / 1e6:.1f} MB")
        _, (base, _), (seconds, size) = page(short), page(short), page(long)
        print(f"its page: {size / 1e6:.1f} MB in {seconds:.1f} s, {seconds / base:.2f} times that of 1,000 steps")
