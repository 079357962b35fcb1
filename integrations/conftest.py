import gc
import json
import os
import platform
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings

import rlguard
from integrations import proof, quick_gc
from integrations import ray_sandbox as sandboxes
from rlguard.core import own_rules
from rlguard.core.settings import VARIABLES
from rlguard.output import log
from tests.clocked import Clock

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")

_cache = tempfile.TemporaryDirectory(prefix="rlguard-datasets-")
os.environ["HF_DATASETS_CACHE"] = _cache.name
for _name in (*VARIABLES, "RAY_ADDRESS"):
    os.environ.pop(_name, None)
os.environ[quick_gc.VARIABLE] = "1"
quick_gc.collect_seldom()

_outcomes = Counter()


def pytest_addoption(parser):
    parser.addoption("--results", help="write what attached, passed and is fixed upstream to this JSON file")


def pytest_collection_modifyitems(items):
    """The rename tests fork this process, and need it as it is before rlguard has wrapped anything."""
    items.sort(key=lambda item: item.path.name != "test_renames.py")


@pytest.fixture(autouse=True)
def contained_errors_fail_the_test(monkeypatch):
    errors = []
    describe = log.describe_bug
    monkeypatch.setattr(log, "describe_bug", lambda error: errors.append(error) or describe(error))
    yield errors
    rlguard.uninstall()
    own_rules._declared.clear()
    if errors:
        raise errors[0]


@pytest.fixture(autouse=True)
def collections_walk_only_this_tests_objects():
    gc.collect()
    gc.freeze()


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def ray_sandbox():
    with sandboxes.opened() as sandbox:
        yield sandbox


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _outcomes[report.outcome] += 1


def pytest_collectreport(report):
    _outcomes["failed"] += report.failed


def pytest_sessionfinish(session):
    if path := session.config.getoption("--results"):
        results = {
            "python": platform.python_version(),
            "tests": {outcome: _outcomes[outcome] for outcome in ("passed", "failed", "skipped")},
            "rules_proved": sorted(proof.PROVED),
            "fixed_upstream": sorted(proof.FIXED_UPSTREAM),
            "guards": proof.GUARD_STATES,
            "called": sorted(proof.CALLED),
            "default_paths": proof.DEFAULT_PATHS,
        }
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(json.dumps(results, indent=1) + "\n")
