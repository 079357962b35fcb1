"""What must hold of the repair of non-finite rewards, whatever the framework and the estimator."""

import itertools
import math

import pytest
from hypothesis import strategies as st

from integrations import proof

GROUP = 3


def spoiled_batches(*bad_values):
    """Lists of groups of rewards, with at least one sound group and one spoiled."""
    finite = st.integers(-20, 20).map(lambda quarters: quarters / 4)
    sound = st.lists(finite, min_size=GROUP, max_size=GROUP)
    mixed = st.lists(finite | st.sampled_from(bad_values), min_size=GROUP - 1, max_size=GROUP - 1)
    spoiled = st.tuples(st.sampled_from(bad_values), mixed).flatmap(
        lambda parts: st.permutations([parts[0], *parts[1]])
    )
    both = st.tuples(st.lists(sound, min_size=1, max_size=3), st.lists(spoiled, min_size=1, max_size=2))
    return both.flatmap(lambda parts: st.permutations(parts[0] + parts[1]))


def assert_repaired(groups, advantages):
    """`advantages` maps groups of rewards to one number for each row, through the framework's own estimator."""
    run = proof.guarded(lambda: advantages(groups))
    assert ("non-finite-reward", "fix") in [(each.rule, each.action) for each in run.findings], run.result
    repaired = [run.result[start : start + GROUP] for start in range(0, len(run.result), GROUP)]
    assert len(repaired) == len(groups) and all(map(math.isfinite, run.result)), repaired

    for rewards, given in zip(groups, repaired, strict=True):
        for worse, better in itertools.permutations(range(GROUP), 2):
            assert not (rewards[worse] < rewards[better] and given[worse] > given[better]), (rewards, given)

    sound = [number for number, rewards in enumerate(groups) if all(map(math.isfinite, rewards))]
    kept, alone = [each for number in sound for each in repaired[number]], advantages([groups[n] for n in sound])
    # Not exact: up to TRL 1.0, a batch is scaled a second time, with a second 1e-4 in the divisor.
    assert kept == pytest.approx(alone, rel=2e-3, abs=1e-4), (kept, alone)
    assert not any(each for number, given in enumerate(repaired) if number not in sound for each in given), repaired
