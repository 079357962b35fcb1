"""`make test` leaves out the long tail, so the sweep must run it."""

import pytest

from integrations.releases import RELEASES, WITH_LONG_TAIL, newest, sweep_marks


def times_run(release, *, long_tail, processes):
    """How many of the sweep's sessions select a test with these marks. pytest's expressions are also Python's."""
    sessions = [sweep_marks(release), *("long_tail" for name in WITH_LONG_TAIL if newest(name) == release)]
    return sum(eval(marks, {"long_tail": long_tail, "processes": processes}) for marks in sessions)


@pytest.mark.parametrize("long_tail", [False, True])
def test_each_test_in_one_process_runs_once_on_every_release(long_tail):
    assert {times_run(release, long_tail=long_tail, processes=False) for release in RELEASES} == {1}


@pytest.mark.parametrize("long_tail", [False, True])
def test_each_test_that_starts_processes_runs_once_on_every_release_of_make_test(long_tail):
    assert {times_run(release, long_tail=long_tail, processes=True) for release in RELEASES if release.in_ci} == {1}
