"""Tells a lasting change of a curve from luck, by a two-sample t-test at each place where it may have changed."""

import itertools
from collections.abc import Sequence

KEPT = 2000
"""A rule keeps so many batches of a curve for this test."""
_ERRORS = 6
"""A change counts from so many standard errors on. A run is looked at again and again, so noise reaches 4 or 5."""
_FEWEST_BEFORE, _FEWEST_AFTER = 5, 10


def has_dropped(means: Sequence[float]) -> bool:
    """Return whether, from some batch on, the means lie further below the earlier ones than their scatter explains."""
    count = len(means)
    average = sum(means) / count
    offsets = [mean - average for mean in means]
    squares = sum(offset * offset for offset in offsets)
    for before, surplus in enumerate(itertools.accumulate(offsets[:-_FEWEST_AFTER]), 1):
        if before >= _FEWEST_BEFORE and surplus > 0:
            explained = surplus * surplus * count / (before * (count - before))
            if explained * (count - 2) > _ERRORS**2 * (squares - explained):
                return True
    return False


def has_risen(means: Sequence[float]) -> bool:
    return has_dropped([-mean for mean in means])
