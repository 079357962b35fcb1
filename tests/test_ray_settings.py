"""What ray.init is given. integrations/verl/test_reach.py shows the effect on a real cluster."""

import json
from types import SimpleNamespace

import pytest

import rlguard
from rlguard.core import children

RAY = """
    STARTED = []

    def init(address=None, *, runtime_env=None, job_config=None):
        STARTED.append(True)
        return runtime_env

    def is_initialized():
        return bool(STARTED)
"""


@pytest.fixture
def ray(packages):
    packages({"ray": RAY})
    import ray

    return ray


def test_the_users_runtime_env_is_kept_and_not_modified(ray):
    rlguard.install("warn", {"tied-group": "fix"})
    theirs = {"pip": ["x"], "env_vars": {"A": "1", "RLGUARD": "strict"}}
    expected = {"pip": ["x"], "env_vars": {"A": "1", "RLGUARD": "strict", "RLGUARD_RULES": "tied-group=fix"}}
    assert ray.init(runtime_env=theirs) == expected
    assert ray.init(job_config=SimpleNamespace(runtime_env=theirs)) == expected
    assert theirs == {"pip": ["x"], "env_vars": {"A": "1", "RLGUARD": "strict"}}


def test_variables_that_the_job_already_has_are_left_out(ray, monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"runtime_env": {"env_vars": {"RLGUARD": "1"}}}))
    rlguard.install()
    assert ray.init() is None


def test_without_the_pth_file_workers_get_the_sitecustomize_folder(ray, monkeypatch):
    monkeypatch.setattr(children, "pth_file_is_installed", lambda: False)
    rlguard.install()
    given = ray.init(runtime_env={"env_vars": {"PYTHONPATH": "/theirs"}})
    assert given["env_vars"]["PYTHONPATH"] == f"{children.SITE_FOLDER}:/theirs"


def test_ray_already_initialised_is_said_once(ray, capsys):
    ray.init()
    rlguard.install()
    rlguard.install("warn")
    (line,) = capsys.readouterr().err.splitlines()
    assert "before ray.init()" in line


def test_an_install_that_changes_nothing_is_quiet_after_ray_init(ray, capsys):
    rlguard.install()
    ray.init()
    rlguard.install()
    assert capsys.readouterr().err == ""
