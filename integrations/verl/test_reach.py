"""Switching rlguard on once, in the driver, covers every process of the job."""

import json

import pytest

from integrations import proof
from integrations.verl.rig import VERSION

long_tail = pytest.mark.long_tail
# From 0.9 on, test_main_ppo.py shows that the variable reaches every process of the whole command.
pytestmark = [pytest.mark.processes, long_tail] if VERSION >= (0, 9) else pytest.mark.processes
ACTIVATIONS = ["install", pytest.param("variable", marks=long_tail)]


def variables_for(activation, log_dir):
    variables = {"RLGUARD": 1, "RLGUARD_RULES": "empty-batch=warn", "RLGUARD_LOG_DIR": log_dir}
    return variables if activation == "variable" else {}


def recorded(log_dir):
    report = json.loads(proof.python("-m", "rlguard", "report", log_dir, "--json").stdout)
    return {rule["rule"]: rule["count"] for rule in report["rules"]}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_loader_and_map_workers(tmp_path, activation):
    done = proof.python(
        "-m", "integrations.verl.loader_workers", activation, tmp_path, variables=variables_for(activation, tmp_path)
    )
    assert done.returncode == 0, done.stderr
    expected = {kind: [True, "malformed-batch", True] for kind in ("fork", "spawn", "forkserver", "map")}
    assert json.loads(done.stdout.splitlines()[-1]) == expected
    assert recorded(tmp_path)["malformed-batch"] >= 4


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    "cluster",
    [
        "running",
        *(pytest.param(each, marks=long_tail) for each in ("started by ray.init", "running, as a submitted job")),
    ],
)
def test_ray_tasks_and_actors(ray_sandbox, tmp_path, activation, cluster):
    variables = variables_for(activation, tmp_path)
    if cluster.startswith("running"):
        ray_sandbox.start_cluster()
    if cluster.endswith("job"):
        # What `ray job submit` sets for its driver. The command itself needs the dashboard.
        job = {"runtime_env": {"env_vars": {"RLGUARD": "1"}}, "metadata": {}}
        variables["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps(job)
    options = json.dumps(ray_sandbox.init_options())
    done = ray_sandbox.python("-m", "integrations.verl.ray_driver", options, activation, tmp_path, variables=variables)
    assert done.returncode == 0, done.stderr
    (result,) = [line for line in done.stdout.splitlines() if line.startswith("RESULT")]
    assert json.loads(result.removeprefix("RESULT")) == {"task": ["kept", ["warn"]], "actor": ["malformed-batch", True]}
    assert "rlguard[empty-batch]" in done.stderr
    assert done.stderr.count("Ray is already initialised") == 1
    assert recorded(tmp_path) == {"empty-batch": 1, "malformed-batch": 1}
