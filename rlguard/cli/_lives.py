"""Gathers from a job's records when each of its runs began and ended, and what became of their processes."""

import dataclasses
from datetime import datetime
from typing import Any

from rlguard.output.snapshot import Snapshot

_MOST = 1000
_RUNS_OF_A_PROCESS = 8
"""Of those that have ended, only the latest can decide how the job has ended."""

Key = tuple[str, int, str]


def key_of(run: Snapshot) -> Key:
    """Return what tells the run's process from all others."""
    return run.host, run.pid, run.process


@dataclasses.dataclass
class Launch:
    """One `rlguard run`. A job on several nodes has one on each."""

    host: str
    process: str
    began: float
    ended: float | None = None
    child: int | None = None
    code: int | None = None
    signal: int | None = None
    received: tuple[int, ...] = ()
    host_peak: int | None = None
    kills_for_memory: int = 0


@dataclasses.dataclass
class Lives:
    runs: dict[Key, dict[str, Snapshot]] = dataclasses.field(default_factory=dict)
    positioned: set[str] = dataclasses.field(default_factory=set)
    """The ids of the runs whose position file was found."""
    exits: dict[Key, Snapshot] = dataclasses.field(default_factory=dict)
    """How the processes that had a run have ended. The outcome is empty unless an exception has ended one."""
    strays: list[tuple[Snapshot, bool]] = dataclasses.field(default_factory=list)
    """The processes without a run that an exception has ended, each with whether a guard ran in it."""
    failed_drivers: dict[str, Snapshot] = dataclasses.field(default_factory=dict)
    """For each Ray job, the latest driver that an exception has ended. It `began` when it started Ray."""
    first_unended: Snapshot | None = None
    """The earliest process in which a guard ran, and which has not said that it ends."""
    has_a_guarded_exit: bool = False
    deaths: dict[str, tuple[float, int | None]] = dataclasses.field(default_factory=dict)
    launches: dict[str, Launch] = dataclasses.field(default_factory=dict)
    """The latest of each host."""

    def add(self, run: Snapshot, is_from_the_record: bool = True) -> None:
        """A run comes as it began, as it was last seen, and as it ended, in any order."""
        runs = self.runs.setdefault(key_of(run), {})
        if not is_from_the_record:
            self.positioned.add(run.id)
        known = runs.get(run.id, run)
        runs[run.id] = max(run, known, key=lambda each: (bool(each.outcome), max(each.seen, each.moved)))
        ended = sorted((each for each in runs.values() if each.outcome), key=lambda each: each.seen)
        for old in ended[:-_RUNS_OF_A_PROCESS]:
            del runs[old.id]


class ProcessLife:
    """It takes the lines of one process."""

    def __init__(self, lives: Lives) -> None:
        self._lives = lives
        self._state: Snapshot | None = None
        """It stands for the process as a whole. The records of 0.1 and 0.2 give none."""
        self._has_exited = self._has_a_run = self.is_the_launcher = False
        self._last_time = ""
        self._ray_job: tuple[str, float] | None = None
        """The job that it drives, and since when."""

    def take(self, event: dict[str, Any]) -> None:
        kind, lives = event["event"], self._lives
        self._last_time = event.get("time", "")
        if kind == "start" and "process" in event:
            began = self._state.began if self._state else seconds_of(event["time"])
            whose = {name: event[name] for name in ("host", "pid", "rank", "process")}
            self._state, self._has_exited = Snapshot.parse(whose | {"id": "", "began": began, "seen": began}), False
        elif kind in ("begin", "end"):
            self._has_a_run = True
            lives.add(Snapshot.parse(event))
        elif kind == "exit" and self._state:
            now, self._has_exited = seconds_of(event["time"]), True
            self._state = Snapshot.parse(vars(self._state) | event | {"began": now, "seen": now, "failed": now})
        elif kind == "driver" and event["job"]:
            self._ray_job = str(event["job"]), seconds_of(event["time"])
        elif kind == "death":
            lives.deaths[str(event["process"])] = float(event["died"]), _number(event["signal"])
        elif kind == "launch":
            self.is_the_launcher = True
            self._launch = Launch(str(event["host"]), str(event["process"]), float(event["began"]))
            known = lives.launches.get(self._launch.host, self._launch)
            lives.launches[self._launch.host] = max(self._launch, known, key=lambda each: each.began)
        elif kind == "landing":
            numbers = {name: _number(event[name]) for name in ("child", "code", "signal", "host_peak")}
            numbers["kills_for_memory"] = int(event["kills_for_memory"])
            received = tuple(map(int, event["received"]))
            vars(self._launch).update(numbers, ended=float(event["ended"]), received=received)

    def finish(self, is_guarded: bool) -> None:
        lives, state = self._lives, self._state
        if state is None or self.is_the_launcher:
            return
        lives.has_a_guarded_exit |= is_guarded and self._has_exited
        if self._ray_job and state.outcome:
            job, began = self._ray_job
            driver = dataclasses.replace(state, began=began)
            lives.failed_drivers[job] = max(driver, lives.failed_drivers.get(job, driver), key=lambda each: each.began)
        if self._has_exited and self._has_a_run:
            lives.exits[key_of(state)] = state
        elif state.outcome:
            lives.strays.append((state, is_guarded))
            if len(lives.strays) > _MOST:  # a sandbox may run any number of programs that crash
                lives.strays.remove(min(lives.strays, key=lambda each: (each[1], each[0].seen)))
        elif is_guarded and not self._has_exited:
            state.seen = max(state.seen, seconds_of(self._last_time, default=state.seen))
            lives.first_unended = min(state, lives.first_unended or state, key=lambda each: each.began)


def seconds_of(text: str, default: float | None = None) -> float:
    try:
        return datetime.fromisoformat(text).timestamp()
    except (TypeError, ValueError):
        if default is None:
            raise
        return default


def _number(value: Any) -> int | None:
    return None if value is None else int(value)
