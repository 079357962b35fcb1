"""Measures two sides in turn, so that the machine's drift hits both sides alike."""

import random
import statistics
import time


def seconds(work, repeats=1, clock=time.perf_counter):
    start = clock()
    for _ in range(repeats):
        work()
    return (clock() - start) / repeats


def compare(label, bare, guarded, *, target, rounds=200, repeats=1, clock=time.perf_counter):
    bare(), guarded()
    pairs = []
    for _ in range(rounds):
        # Whichever side runs second finds the memory warm, so each round has both orders.
        first, second, third, fourth = (seconds(work, repeats, clock) for work in (bare, guarded, guarded, bare))
        pairs.append(((first + fourth) / 2, (second + third) / 2))
    show(label, pairs, target)


def show(label, pairs, target):
    """Print the median of the paired ratios, with a 95% bootstrap interval."""
    ratios = [guarded / bare for bare, guarded in pairs]
    draws = random.Random(0)
    medians = sorted(statistics.median(draws.choices(ratios, k=len(ratios))) for _ in range(1000))
    base = statistics.median(bare for bare, _ in pairs)
    verdict = "ok" if statistics.median(ratios) <= target else "within noise" if medians[25] <= target else "MISSED"
    print(
        f"{label:<52}{statistics.median(ratios):.3f}x ({medians[25]:.3f} to {medians[974]:.3f}) "
        f"of {base * 1000:.3f} ms; target {target:g}x: {verdict}",
        flush=True,
    )
