"""Which rank is named when a job stalls, and what the question costs."""

import dataclasses

import pytest

import rlguard
from rlguard.core.lifecycle import inquiry, watchdog
from rlguard.core.lifecycle.inquiry import Inquiry
from rlguard.core.lifecycle.watch import Watch
from rlguard.core.run import Run
from rlguard.events import Stall, Whereabouts
from rlguard.rules.lifecycle import stalled
from tests.clocked import HOUR, MINUTE, Clock, Rank, Store

WAITS = {"places": ["torch/distributed/c10d.py:9 in all_reduce"], "is_in_a_collective": True}
READS = {"places": ["transformers/trainer.py:9 in training_step"]}
UPLOADS = {"places": ["train.py:9 in upload"]}


def job(*ranks, role=""):
    plain = Whereabouts(role, 0, 5, 20, "updating", silent=200, limit=180, usual=1.0)
    return [dataclasses.replace(plain, rank=rank, **fields) for rank, fields in enumerate(ranks)]


@pytest.mark.parametrize(
    ("ranks", "awaited"),
    [
        ([WAITS, UPLOADS], [1]),
        ([READS, UPLOADS | {"step": 4}], [1]),  # on a GPU, a rank waits at its next read
        ([READS, READS, UPLOADS, READS], [2]),
        ([WAITS, READS, READS, UPLOADS, READS], [3]),
        ([WAITS | {"step": 4}, WAITS, WAITS], [0]),  # only one rank has made that call
        ([WAITS, WAITS | {"step": 4}, UPLOADS | {"step": 4}], [2]),
        ([READS, READS | {"holds_the_gil": True}], [1]),
        ([UPLOADS, UPLOADS], []),
        ([WAITS, WAITS], []),
        ([READS, UPLOADS], []),
    ],
)
def test_the_rank_for_which_the_others_wait(ranks, awaited):
    fault = stalled.found(Stall(processes=job(*ranks)))
    assert ("the others wait for" in fault.cause) == bool(fault.details["ranks"])
    assert fault.details["ranks"] == awaited


@pytest.mark.parametrize(("own", "is_blamed"), [(WAITS, True), (UPLOADS, False)])
def test_a_rank_that_does_not_answer_is_blamed_only_by_ranks_that_wait(own, is_blamed):
    cause = stalled.found(Stall(processes=job(own), unheard=[1])).cause
    assert "gave no answer" in cause and cause.startswith("the others wait for rank 1") == is_blamed


def test_workers_say_what_the_trainer_waits_for():
    trainer = Whereabouts("", None, 2, 9, "generating", 300, 180, 20.0, ["verl/buffer.py:4 in sample"])
    agent = Whereabouts("agent worker", None, None, None, "", 290, HOUR, None, ["tools.py:7 in search"])
    idle = dataclasses.replace(agent, places=[])
    fault = stalled.found(Stall(processes=[trainer, dataclasses.replace(agent, outstanding=1, rows=[5]), idle]))
    assert fault.where == "step 2 of 9, while generating" and fault.what.startswith("nothing has moved for 4 min 50 s")
    assert fault.cause == (
        "the trainer is at verl/buffer.py:4 in sample; 1 agent worker is at tools.py:7 in search; "
        "1 rollout is outstanding, of dataset row 5"
    )


@pytest.mark.parametrize(
    ("processes", "is_stalled"),
    [
        (job(WAITS, UPLOADS), True),
        (job(WAITS, UPLOADS | {"phase": "saving", "limit": HOUR}), False),
        (job(WAITS, UPLOADS | {"phase": "evaluating", "silent": 1}), False),
        (job(WAITS, UPLOADS | {"is_debugged": True}), False),
        (job(WAITS | {"timeout": 600}, UPLOADS | {"limit": HOUR}), True),
        (job(READS | {"timeout": 600, "limit": HOUR}, UPLOADS | {"limit": HOUR}), True),
        (job(*[UPLOADS | {"timeout": 600, "limit": HOUR}] * 2), False),
        (job(READS) + job(UPLOADS | {"silent": 20}, role="agent worker"), False),
        (job(READS) + job(UPLOADS | {"limit": HOUR}, role="agent worker"), True),
    ],
)
def test_a_job_is_stalled_only_if_no_process_is_at_work(processes, is_stalled):
    assert inquiry.is_stalled(processes) == is_stalled


class Cluster:
    """Each rank has rlguard's real watchdog, inquiry and channel. They take turns in this thread."""

    def __init__(self, monkeypatch, size, timeout=None):
        rlguard.install()
        self.clock, self.store, self.ranks, self._busy = Clock(monkeypatch), Store(), [], []
        monkeypatch.setattr(Watch, "sample", Watch.sample if size < 10 else lambda _: None)
        monkeypatch.setattr("rlguard.core.lifecycle.stacks.of_thread", lambda _: ())
        monkeypatch.setattr("rlguard.core.lifecycle.stacks.of_threads", dict)
        monkeypatch.setattr("rlguard.core.lifecycle.stacks.of_users_tasks", list)
        for rank in range(size):
            channel, guard = Rank(self.store, rank, size, timeout), watchdog.Watchdog()
            guard._inquiries[channel] = Inquiry(channel, sleep=self.wait)
            guard.watches = [Watch(Run(channel), "a test", lambda: True, "", True)]
            self.ranks.append(guard)
        self.positions = [each.watches[0].position for each in self.ranks]

    def step(self, number, ranks=slice(None), phase="updating"):
        for position in self.positions[ranks]:
            position.enter(phase, number)

    def wait(self, seconds):
        end = self.clock.now + seconds
        while self.clock.now < end:
            self.clock.now += 2
            for guard in self.ranks:
                if guard not in self._busy:
                    self._busy.append(guard)
                    guard.tick()
                    self._busy.pop()


def load_of_a_stall(monkeypatch, size):
    cluster = Cluster(monkeypatch, size)
    cluster.store.load.clear()
    for number in range(1, 5):
        cluster.step(number)
        cluster.wait(4)
    assert not cluster.store.load, "quick steps cost the store nothing"
    cluster.step(5, slice(-1))
    cluster.wait(190)
    (finding,) = rlguard.findings()
    assert finding.count == 1 and f"the others wait for rank {size - 1};" in finding.message
    assert len(finding.message) < 1000
    rlguard.uninstall()
    return cluster.store.load


def test_the_load_on_the_store_grows_no_faster_than_the_ranks(monkeypatch):
    few, many = load_of_a_stall(monkeypatch, 100), load_of_a_stall(monkeypatch, 1000)
    assert many["requests"] <= 10.5 * few["requests"] and many["bytes"] <= 11 * few["bytes"], (few, many)


def test_ranks_that_wait_for_the_first_save_are_quiet(monkeypatch):
    cluster = Cluster(monkeypatch, 3)
    for number in range(1, 5):
        cluster.step(number)
    cluster.step(4, phase="saving")
    cluster.step(5, slice(1, None))
    cluster.wait(30 * MINUTE)
    assert rlguard.findings() == []
    cluster.ranks.pop(0)  # it holds the GIL while it writes
    cluster.wait(20 * MINUTE)
    assert rlguard.findings() == []
    cluster.wait(11 * MINUTE)
    assert "rank 0 gave no answer" in rlguard.findings()[0].message


def test_it_speaks_before_the_timeout_and_only_once(monkeypatch, capsys):
    cluster = Cluster(monkeypatch, 3, timeout=10 * MINUTE)
    monkeypatch.setattr("rlguard.core.lifecycle.stacks.is_in_a_collective", lambda _: True)
    cluster.step(1)
    cluster.wait(7 * MINUTE)
    assert rlguard.findings() == []
    cluster.wait(MINUTE)
    (finding,) = rlguard.findings()
    assert "the process group's timeout is 10 min" in finding.message
    cluster.wait(MINUTE)
    cluster.step(2)
    cluster.wait(10)
    printed = capsys.readouterr().err
    assert printed.count("rlguard[stalled]") == printed.count("moves again") == 1
    cluster.wait(9 * MINUTE)
    assert len(rlguard.findings()) == 1, "it has come through such a wait before"
