"""Ray's actors and tasks as plain calls, on one rank. The classes are still those that Ray's own decorator has made.

Nothing is pickled, so a new seam inside an actor must also be proved on real Ray.
"""

import asyncio
import contextlib
import copy
import inspect
import os
from types import SimpleNamespace
from unittest import mock

import ray
from transformers import PreTrainedTokenizerBase


class _Shared:
    def __deepcopy__(self, memo):
        return self


class _Outcome(_Shared):
    def __init__(self, function, args=(), kwargs=None):
        kwargs = kwargs or {}
        tokenizers = {id(each): each for each in kwargs.values() if isinstance(each, PreTrainedTokenizerBase)}
        args, kwargs = copy.deepcopy((args, kwargs), tokenizers)
        self.value = self.error = None
        try:
            value = function(*(_get(each) if isinstance(each, _Outcome) else each for each in args), **kwargs)
            self.value = asyncio.run(value) if inspect.iscoroutine(value) else value
        except Exception as error:
            self.error = error


class _Actor(_Shared):
    def __init__(self, decorated, args, kwargs):
        self._instance = object.__new__(decorated.__ray_metadata__.modified_class)
        with mock.patch("torch.distributed.is_initialized", lambda: False):  # as in a new process
            _get(_Outcome(self._instance.__init__, args, kwargs))

    def __getattr__(self, name):
        return SimpleNamespace(remote=lambda *args, **kwargs: _Outcome(getattr(self._instance, name), args, kwargs))


def _get(outcome):
    if isinstance(outcome, list):
        return [_get(each) for each in outcome]
    if outcome.error:
        raise outcome.error
    return copy.deepcopy(outcome.value)


def _put(value):
    return _Outcome(lambda kept: kept, [value])


def _wait(outcomes, num_returns, timeout):
    return outcomes[:num_returns], outcomes[num_returns:]


@contextlib.contextmanager
def instead_of_ray():
    from openrlhf.trainer.ray import vllm_engine

    def run_task(task, args, kwargs, **_):
        return _Outcome(task._function, args, kwargs)

    with (
        mock.patch.dict(os.environ, RAY_ADDRESS="none"),
        mock.patch.multiple(ray, init=None, is_initialized=lambda: True, get=_get, put=_put, wait=_wait, cancel=id),
        mock.patch.object(ray.actor.ActorClass, "_remote", lambda cls, args, kwargs, **_: _Actor(cls, args, kwargs)),
        mock.patch.object(ray.remote_function.RemoteFunction, "_remote", run_task),
        # The real one finds the address by opening a socket towards the internet.
        mock.patch.object(ray._private.services, "get_node_ip_address", lambda: "127.0.0.1"),
        mock.patch.object(vllm_engine, "placement_group", lambda *_, **__: SimpleNamespace(ready=lambda: _put(None))),
    ):
        yield
