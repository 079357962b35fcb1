"""Carries the settings to Ray's workers, which inherit no variables from the driver."""

import json
import os
import sys

from rlguard.adapters.ray._channel import CHANNEL
from rlguard.core import children, plugins, settings
from rlguard.core.lifecycle import following
from rlguard.core.lifecycle.memory import GpuGauge
from rlguard.core.lifecycle.watch import LAUNCHER
from rlguard.core.run import of as run_of
from rlguard.output import dashboard, log, record
from rlguard.patch.guard import RUN, Call, HookBody, guard
from rlguard.rules.lifecycle import stalled
from rlguard.rules.repairs import Repair


@guard("ray:init", reads=["runtime_env", "job_config"])
def forward_settings(call: Call) -> HookBody:
    if settings.active is None:
        return
    # A runtime_env argument replaces the one in job_config, so the user's may be in either.
    runtime_env = call["runtime_env"] or getattr(call["job_config"], "runtime_env", None) or {}
    users = runtime_env.get("env_vars") or {}
    ours = {name: value for name, value in settings.active.variables().items() if name not in users}
    if not children.pth_file_is_installed():
        # Ray expands the placeholder on each worker.
        ours["PYTHONPATH"] = children.with_site_folder(users.get("PYTHONPATH", "${PYTHONPATH}"))
    # Under `ray job submit`, ray.init raises if it is given a variable that the job already has.
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    in_job = (job.get("runtime_env") or {}).get("env_vars") or {}
    if added := {name: value for name, value in ours.items() if name not in in_job}:
        extended = {**runtime_env, "env_vars": {**users, **added}}
        yield Repair(lambda: call.with_arguments(runtime_env=extended), "passed the settings on")


@guard("ray:init")
def join_the_job(call: Call) -> HookBody:
    """Tell the job what the launcher has said and found, so that no worker repeats it and the metrics count it."""
    yield RUN
    record.write("driver", job=CHANNEL.job())
    CHANNEL.carry_over(log.notices())
    dashboard.share(CHANNEL)
    if stranded := plugins.out_of_workers_reach():
        log.notice(
            f"no plug-in declares {', '.join(stranded)}, so Ray's workers check that only if they import its module. "
            "Put it in a file of its own, and name that in RLGUARD_PLUGINS or install(plugins=...)."
        )


@guard("ray:init")
def listen_for_a_stop(call: Call) -> HookBody:
    """Ray would run a training task again if only its own process ended, so the driver must end the job."""
    yield RUN
    if settings.active and settings.active.rules.get(stalled.RULE.name) == "raise":
        run = run_of(None, CHANNEL)
        if not following.watch_of(run):
            following.begin(run, call.place, call.is_guarding, GpuGauge(), role=LAUNCHER)


def warn_if_out_of_reach() -> None:
    ray = sys.modules.get("ray")
    if hasattr(ray, "__path__") and getattr(ray, "is_initialized", bool)():
        log.notice(
            "Ray is already initialised, so its workers do not get these settings. Call rlguard.install() "
            "before ray.init(), or start the driver with RLGUARD=1."
        )
