"""Reads what Linux tells of a process. Elsewhere, each answer is that nothing is known."""

import functools
import mmap
import os

from rlguard.core import signals

_STATE, _PARENT, _START, _EXIT_STATUS = 0, 1, 19, 49
"""Places in /proc/PID/stat, after the command's name."""


def identity(pid: int) -> str:
    """Return a text that tells this process from all others, also from a later one with its id."""
    stat = _stat(pid)
    return f"{_machine()} {pid} {stat[_START]}" if stat and _machine() else ""


def local_pid(process: str) -> int | None:
    """Return the id of the process with that identity, if it has run on this machine and in this container."""
    machine, pid, _ = process.split(" ") if process.count(" ") == 2 else ("", "", "")
    return int(pid) if machine and machine == _machine() and pid.isdecimal() else None


def is_alive(process: str) -> bool | None:
    """Return None for a process that cannot be seen from here."""
    if (pid := local_pid(process)) is None:
        return None
    return identity(pid) == process and _stat(pid)[:1] not in (["Z"], ["X"], [])


def is_suspended(pid: int) -> bool:
    return _stat(pid)[:1] in (["T"], ["t"])


def fatal_signal(process: str) -> int | None:
    """Return the signal that has killed it. That shows only until its parent has waited for it."""
    stat = _stat(pid) if (pid := local_pid(process)) else []
    is_the_same = len(stat) > _EXIT_STATUS and process.endswith(f" {stat[_START]}")
    return os.WTERMSIG(status) if is_the_same and os.WIFSIGNALED(status := int(stat[_EXIT_STATUS])) else None


def parent(pid: int) -> int | None:
    return int(stat[_PARENT]) if (stat := _stat(pid)) else None


def descendants(pid: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for name in os.listdir("/proc") if _machine() else ():
        if name.isdecimal() and (stat := _stat(int(name))):
            children.setdefault(int(stat[_PARENT]), []).append(int(name))
    found = children.pop(pid, [])
    for each in found:
        found += children.pop(each, [])
    return found


def signal_numbers(pid: int, *kinds: str) -> set[int]:
    """Return the signals that it catches (SigCgt), ignores (SigIgn) or blocks (SigBlk)."""
    lines = (line.partition(":") for line in _read(f"/proc/{pid}/status").splitlines())
    masks = [int(mask, 16) for kind, _, mask in lines if kind in kinds]
    return {bit + 1 for mask in masks for bit in range(mask.bit_length()) if mask >> bit & 1}


def resident_bytes() -> int | None:
    pages = _read("/proc/self/statm").split()
    return int(pages[1]) * mmap.PAGESIZE if pages else None


def kills_for_memory() -> int:
    """Return how many processes this machine's kernel has killed for lack of memory."""
    return int(_read("/proc/vmstat").partition("\noom_kill ")[2].partition("\n")[0] or 0)


@functools.cache
def _machine() -> str:
    with signals.suppress(OSError):
        return _read("/proc/sys/kernel/random/boot_id").strip() + os.readlink("/proc/self/ns/pid")
    return ""


def _stat(pid: int) -> list[str]:
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def _read(path: str) -> str:
    with signals.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read().decode(errors="replace")
    return ""
