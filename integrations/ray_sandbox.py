"""Starts every Ray in these tests, on loopback only."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from integrations import proof

_AS_ROOT = os.getuid() == 0
# On two busy cores, workers that are started ahead or run at low priority starve the ones that are needed.
_PATIENT = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_enable_metrics_collection": "0",
    "RAY_memory_monitor_refresh_ms": "0",
}


class RaySandbox:
    """Ray asks cloud metadata addresses unless ~/ray_bootstrap_config.yaml exists, even with its statistics off,
    and swaps 127.0.0.1 for the outward address unless it believes that it is not in a cluster.
    """

    def __init__(self, folder, enter_network):
        (Path(folder) / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        self._folder = folder
        self._enter_network = enter_network
        self._variables = _PATIENT | {
            "HOME": folder,
            "HF_HUB_OFFLINE": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        self._head = self._address = None

    def init_options(self, cpus=2, gpus=0):
        """For ray.init. Without a running cluster, it starts one."""
        options = {"address": self._address or "local", "_node_ip_address": "127.0.0.1", "include_dashboard": False}
        own = {"num_cpus": cpus, "num_gpus": gpus, "object_store_memory": 200_000_000, "_temp_dir": f"{self._folder}/r"}
        return options if self._address else options | own

    def python(self, *arguments, variables, **options):
        launcher = list(self._enter_network)
        if launcher and not self._address:  # then no process of its Ray outlives the driver, even after a timeout
            launcher += ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        return proof.python(*arguments, variables=variables | self._variables, launcher=launcher, **options)

    def start_cluster(self):
        ray, port = [*self._enter_network, sys.executable, "-m", "ray.scripts.scripts"], proof.free_port()
        variables = os.environ | self._variables | {"PYTHONUNBUFFERED": "1"}
        # A cluster needs a token. It is written to the temporary HOME, where the driver finds it.
        subprocess.run([*ray, "get-auth-token", "--generate"], env=variables, check=True, capture_output=True)
        command = [*ray, "start", "--head", "--block", f"--port={port}"]
        command += ["--node-ip-address=127.0.0.1", "--include-dashboard=false", "--disable-usage-stats"]
        command += ["--num-cpus=2", "--num-gpus=0", "--object-store-memory=100000000", f"--temp-dir={self._folder}/r"]
        log = Path(self._folder) / "head.log"
        with log.open("w") as output:
            self._head = subprocess.Popen(command, env=variables, stdout=output, stderr=output, start_new_session=True)
        deadline = time.monotonic() + 120
        while "Ray runtime started" not in log.read_text():
            assert self._head.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        self._address = f"127.0.0.1:{port}"

    def close(self):
        if self._head is not None:
            self._head.terminate()
            try:
                self._head.wait(60)
            except subprocess.TimeoutExpired:
                os.killpg(self._head.pid, signal.SIGKILL)


@contextlib.contextmanager
def opened():
    with (
        # Not pytest's tmp_path: Ray's socket paths must be short.
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
        loopback_network() as enter_network,
        contextlib.closing(RaySandbox(folder, enter_network)) as sandbox,
    ):
        yield sandbox


@contextlib.contextmanager
def loopback_network():
    """The words that run a command in a network namespace with only loopback. Empty where that is not allowed."""
    hold = "command -v nsenter >/dev/null && unshare --pid --fork --mount-proc true && ip link set lo up && echo && cat"
    command = f"exec unshare --net {'' if _AS_ROOT else '--map-root-user'} sh -c '{hold}'"
    with subprocess.Popen(["sh", "-c", command], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        as_user = [] if _AS_ROOT else ["--user", "--preserve-credentials"]
        yield ["nsenter", f"--target={holder.pid}", "--net", *as_user] if holder.stdout.readline() else []
