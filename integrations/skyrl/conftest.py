import asyncio

import datasets
import pytest


@pytest.fixture(autouse=True, scope="session")
def filter_in_this_process():
    """For speed only: SkyRL would spawn processes to filter a handful of rows."""
    with pytest.MonkeyPatch.context() as patch:
        real_map = datasets.Dataset.map
        patch.setattr(datasets.Dataset, "map", lambda *args, **kwargs: real_map(*args, **kwargs | {"num_proc": None}))
        yield


@pytest.fixture(autouse=True)
def rollouts_start_in_order(monkeypatch):
    """as_completed starts its tasks in the order of a set, so two runs could not be compared."""
    real = asyncio.as_completed
    monkeypatch.setattr(
        asyncio, "as_completed", lambda work, **options: real(list(map(asyncio.ensure_future, work)), **options)
    )
