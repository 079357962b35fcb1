"""Gives the tiny model a NaN gradient in chosen backward passes, while its loss stays finite.

A worker that imports this takes the passes from a variable: "RANK:PASS,PASS".
"""

import itertools
import math
import os
from unittest import mock

import wrapt

VARIABLE = "RLGUARD_TEST_BAD_PASSES"


def in_passes(*passes, rank=0):
    """They count from 1."""
    from transformers.models.llama.modeling_llama import LlamaModel

    real, calls = LlamaModel.forward, itertools.count(1)

    def spoil(gradient):
        return gradient * math.nan if next(calls) in passes and int(os.environ.get("RANK", 0)) == rank else gradient

    def forward(*args, **kwargs):
        output = real(*args, **kwargs)
        if output.last_hidden_state.requires_grad:
            output.last_hidden_state.register_hook(spoil)
        return output

    return mock.patch.object(LlamaModel, "forward", forward)


def during(action, *passes, rank=0):
    def spoiled():
        with in_passes(*passes, rank=rank):
            return action()

    return spoiled


def _from_the_variable(_):
    rank, _, passes = os.environ[VARIABLE].partition(":")
    in_passes(*map(int, passes.split(",")), rank=int(rank)).start()


if VARIABLE in os.environ:
    wrapt.register_post_import_hook(_from_the_variable, "transformers.models.llama.modeling_llama")
