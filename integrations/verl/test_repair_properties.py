import itertools
import math

import pytest
from hypothesis import given, settings

from integrations.repair_properties import GROUP, assert_repaired, spoiled_batches
from integrations.verl import rig


@pytest.mark.parametrize("estimator", [each for each in rig.ESTIMATORS if each != "gdpo"])
@settings(max_examples=40)
@given(groups=spoiled_batches(math.nan, math.inf, -math.inf))
def test_the_repair_on_verls_own_estimators(estimator, groups):
    def advantages(groups):
        scores = list(itertools.chain(*groups))
        batch = rig.rollouts(scores, [str(row // GROUP) for row in range(len(scores))], [2] * len(scores))
        return rig.advantages(batch, estimator)["advantages"][:, 0].tolist()

    assert_repaired(groups, advantages)
