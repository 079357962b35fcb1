"""Carries the settings to Ray's workers, which inherit no variables from the driver."""

import json
import os
import sys

from rlguard.runtime import agent, children, log
from rlguard.runtime.call import Call
from rlguard.runtime.guard import RUN, Steps, guard


@guard("ray:init", rules=[], reads=["runtime_env", "job_config"])
def forward_settings(call: Call) -> Steps:
    if agent.settings is None:
        return
    # A runtime_env argument replaces the one in job_config, so the user's may be in either.
    runtime_env = call["runtime_env"] or getattr(call["job_config"], "runtime_env", None) or {}
    users = runtime_env.get("env_vars") or {}
    ours = {name: value for name, value in agent.settings.variables().items() if name not in users}
    if not children.pth_file_is_installed():
        # Ray expands the placeholder on each worker.
        ours["PYTHONPATH"] = children.with_site_folder(users.get("PYTHONPATH", "${PYTHONPATH}"))
    # Under `ray job submit`, ray.init raises if it is given a variable that the job already has.
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    in_job = (job.get("runtime_env") or {}).get("env_vars") or {}
    if added := {name: value for name, value in ours.items() if name not in in_job}:
        call["runtime_env"] = {**runtime_env, "env_vars": {**users, **added}}
    yield RUN


def warn_if_out_of_reach() -> None:
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    if is_initialized is not None and is_initialized():
        log.notice(
            "Ray is already initialised, so its workers do not get these settings. Call rlguard.install() "
            "before ray.init(), or start the driver with RLGUARD=1."
        )
