"""Makes a run stall, run out of memory or die, in the tiny model's forward pass or in a function of the user's.

A worker that imports this takes its mishap from a variable: "RANK:PASS:KIND".
"""

import itertools
import os
import re
import signal
import time
from unittest import mock

import wrapt

VARIABLE = "RLGUARD_TEST_MISHAP"


def hang():
    time.sleep(3600)


def hold_the_gil():
    re.match(r"(\d+\s?)+$", "1" * 64 + "x")


def allocate():
    import torch

    torch.empty(2**50, dtype=torch.uint8)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def crash():
    return {}["Zanzibar"]


def at_call(number, mishap):
    """Return a function that has the mishap at that call, counted from 1."""
    calls = itertools.count(1)
    return lambda: mishap() if next(calls) == number else None


def in_pass(number, mishap, *, rank=0, training=True):
    """Only the passes that need a gradient count, or without `training` only the others."""
    import torch
    from transformers.models.llama.modeling_llama import LlamaModel

    real, count = LlamaModel.forward, at_call(number, mishap)

    def forward(*args, **kwargs):
        if torch.is_grad_enabled() == training and int(os.environ.get("RANK", 0)) == rank:
            count()
        return real(*args, **kwargs)

    return mock.patch.object(LlamaModel, "forward", forward)


def during(action, number, mishap, **options):
    def spoiled():
        with in_pass(number, mishap, **options):
            return action()

    return spoiled


def _from_the_variable(_):
    rank, number, kind = os.environ[VARIABLE].split(":")
    in_pass(int(number), globals()[kind], rank=int(rank)).start()


if VARIABLE in os.environ:
    wrapt.register_post_import_hook(_from_the_variable, "transformers.models.llama.modeling_llama")
