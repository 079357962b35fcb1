"""What is said of a failed allocation, and that the exception stays as it was."""

import errno
import random

import pytest

import rlguard
from rlguard.core import failures
from rlguard.events import OutOfMemory
from rlguard.rules.lifecycle import out_of_memory

MIB = 2**20


def fault(sizes=(), **fields):
    given = {"device": "GPU", "phase": "updating", "names": {"updating": "the_size"}} | fields
    (found,) = out_of_memory.check.find(
        OutOfMemory(**given, in_use=[(at, size * MIB) for at, size in enumerate(sizes, 1)])
    )
    return found


@pytest.mark.parametrize(
    ("sizes", "is_growing"),
    [
        (range(1000, 2000, 50), True),
        ([1000] * 40 + list(range(1000, 2000, 200)), True),
        ([1000, 1100, 1200, 1190, 1300, 1400, 1500, 1600], True),
        ([1000] * 20, False),
        ([1000] * 10 + [3000] * 10, False),  # one large batch has made the allocator keep more
        ([1000, 1001, 1002, 1003, 3000, 3001, 3002], False),
        (range(1000, 1020), False),
        ([1000, 2000, 3000], False),
        ([1000, 1500] * 10, False),
    ],
)
def test_growth_is_told_from_a_jump_and_from_noise(sizes, is_growing):
    found = fault(sizes)
    assert found.details["growing"] == is_growing == ("kept from step to step" in found.fix)
    assert ("lower the_size" in found.fix) != is_growing


def test_noise_is_seldom_taken_for_growth():
    draws = random.Random(0)
    alarms = sum(fault([int(draws.gauss(1000, 30)) for _ in range(40)]).details["growing"] for _ in range(300))
    assert alarms <= 3


@pytest.mark.parametrize(
    ("fields", "cause", "doubts_the_batch"),
    [
        ({"tokens": 9000, "fitted": 4000}, "this batch has 9,000 tokens, and the largest that fitted had 4,000", False),
        ({"tokens": 9000}, "this batch has 9,000 tokens, and none has fitted yet", False),
        ({"tokens": 900, "fitted": 4000}, "this batch has 900 tokens, and the largest that fitted had 4,000", True),
    ],
)
def test_the_batch_is_blamed_only_if_it_is_the_largest(fields, cause, doubts_the_batch):
    found = fault(**fields)
    assert found.cause.startswith(cause) and ("what else uses the GPU" in found.fix) == doubts_the_batch


class OutOfMemoryError(RuntimeError):
    pass


def wrapped(cause):
    error = ValueError()
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "device"),
    [
        (MemoryError(), "host"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), "host"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried"), "host"),
        (OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "GPU"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), "GPU"),
        (wrapped(RuntimeError("CUDA error: out of memory")), "GPU"),
        (KeyError("CUDA out of memory"), ""),
        (OSError(errno.ENOSPC, "No space left on device"), ""),
    ],
)
def test_which_exceptions_are_failed_allocations(error, device):
    assert failures.lacking_memory(error) == device


@pytest.mark.parametrize("action", ["warn", "raise"])
def test_a_real_leak_and_the_exception_keeps_its_type(action):
    rlguard.install(rules={"out-of-memory": action})
    kept = []
    with pytest.raises(MemoryError), rlguard.Run() as run:
        for step in range(1, 20):
            run.emit(rlguard.Rollouts(step=step, lengths=[10 * step, 5]))
            with run.phase("updating"):
                kept.append(b"x" * (20 * MIB if step < 9 else 2**60))
    (finding,) = rlguard.findings()
    assert "step 9, while updating" in finding.message and "memory had been growing step by step" in finding.message
    assert "this batch has 95 tokens, and the largest that fitted had 85" in finding.message


def test_an_allocation_that_the_loop_gets_over_is_quiet():
    rlguard.install()
    with rlguard.Run() as run, pytest.raises(MemoryError), run.phase("updating"):
        bytes(2**60)
    assert rlguard.findings() == []
