"""Methods of a class behind `@ray.remote`, on a stand-in for the decorator. The integration tests use Ray itself."""

import asyncio
import inspect
import pickle

from rlguard.adapters.ray._actors import ActorClasses


class Actor:
    __ray_actor_class__ = object


def portable(original, wrap):
    return ActorClasses().wrapped(Actor, original, wrap)


def doubled(original):
    if inspect.iscoroutinefunction(original):

        async def twice_later(number):
            return 2 * await original(number)

        return twice_later
    return lambda number: 2 * original(number)


def successor(number):
    return number + 1


async def successor_later(number):
    return number + 1


def arrival(method):
    """What a worker makes of the wrapper in the method's closure, and the arguments with which it does so."""
    return inspect.getclosurevars(method).nonlocals["wrapper"].__reduce__()


def test_the_class_behind_the_decorator():
    class Decorated:
        pass

    class Metadata:
        modified_class = int

    decorated = Decorated()
    decorated.__ray_metadata__ = Metadata
    assert ActorClasses().behind(decorated) is int
    assert [ActorClasses().behind(each) for each in (Decorated, None)] == [Decorated, None]


def test_a_coroutine_stays_one():
    method = portable(successor_later, doubled)
    assert inspect.iscoroutinefunction(method) and asyncio.run(method(1)) == 4
    assert portable(successor, doubled)(1) == 4


def test_a_worker_wraps_the_method_again():
    arrive, arguments = arrival(portable(successor, doubled))
    assert arrive(*arguments)(1) == 4


def test_a_worker_that_lacks_rlguard_runs_the_original_and_says_so(capsys):
    method = portable(successor, doubled)
    arrive, (original, _) = arrival(method)
    assert arrive(original, b"cno_such_package\nwrap\n.") is successor
    assert "successor runs unguarded in this worker" in capsys.readouterr().err
    # Both travel by value, with the globals that they name.
    for function in (method, arrive):
        assert inspect.getclosurevars(function).globals.keys() <= {"pickle", "sys", "__name__"}
    assert pickle.loads(arrival(method)[1][1]) is doubled
