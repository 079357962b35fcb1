"""The counts behind the metrics. integrations/*/test_team.py read them back from real TensorBoard logs."""

import json

import rlguard
from rlguard.core import runs
from rlguard.core.host import Host
from rlguard.output import dashboard


class Board:
    def __init__(self):
        self.notes = {}

    def put(self, topic, note):
        self.notes[topic] = json.dumps(note)

    def under(self, prefix):
        return [json.loads(note) for topic, note in self.notes.items() if topic.startswith(f"{prefix}/")]


def test_routine_findings_add_no_key(toyrl):
    rlguard.install()
    from toyrl.core import total

    total((1, 2))
    assert rlguard.findings() and dashboard.metrics(Host()) == {}
    total([13]), total([13, -1])
    assert dashboard.metrics(Host()) == {"rlguard/dropped-rows": 2, "rlguard/identical-pair": 1}


def test_what_every_rank_finds_counts_once_and_the_rest_adds_up():
    host = Host(board=Board())
    for _ in range(3):
        dashboard.reset()
        dashboard.count("non-finite-step", 2, True, runs.Run(), host)
        dashboard.count("failed-rollout", 2, False, runs.Run(), host)
    assert dashboard.metrics(host) == {"rlguard/failed-rollout": 6, "rlguard/non-finite-step": 2}


def test_a_forked_worker_leaves_its_parents_connections_alone():
    host = Host(board=Board())
    dashboard.reset(forked=True)
    dashboard.count("malformed-row", 1, False, runs.Run(), host)
    assert not host.board.notes and dashboard.metrics(host) == {"rlguard/malformed-row": 1}
