"""The counts behind the metrics. integrations/*/test_team.py read them back from real TensorBoard logs."""

import rlguard
from rlguard.core.channel import Channel
from rlguard.core.run import Run
from rlguard.output import dashboard


def test_routine_findings_add_no_key(toyrl):
    rlguard.install()
    from toyrl.core import total

    total((1, 2))
    assert rlguard.findings() and dashboard.metrics(Channel()) == {}
    total([13]), total([13, -1])
    assert dashboard.metrics(Channel()) == {"rlguard/dropped-rows": 2, "rlguard/identical-pair": 1}


def test_what_every_rank_finds_counts_once_and_the_rest_adds_up():
    channel = Channel()
    for _ in range(3):
        dashboard.reset()
        dashboard.count("non-finite-step", 2, True, Run(channel))
        dashboard.count("failed-rollout", 2, False, Run(channel))
    assert dashboard.metrics(channel) == {"rlguard/failed-rollout": 6, "rlguard/non-finite-step": 2}


def test_a_forked_worker_leaves_its_parents_connections_alone():
    channel = Channel()
    dashboard.reset(forked=True)
    dashboard.count("malformed-row", 1, False, Run(channel))
    assert not channel.read_all("counts 0") and dashboard.metrics(channel) == {"rlguard/malformed-row": 1}
