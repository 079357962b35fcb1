import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from integrations import proof


class RaySandbox:
    """Starts every Ray in these tests, on loopback only.

    Ray asks cloud metadata addresses unless ~/ray_bootstrap_config.yaml exists, even with its statistics off,
    and swaps 127.0.0.1 for the outward address unless it believes that it is not in a cluster.
    """

    def __init__(self, folder):
        (Path(folder) / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        self.folder = folder
        self.variables = {"HOME": folder, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        self.head = self.address = None

    def start_cluster(self):
        ray, port = [sys.executable, "-m", "ray.scripts.scripts"], proof.free_port()
        variables = os.environ | self.variables | {"PYTHONUNBUFFERED": "1"}
        # A cluster needs a token. It is written to the temporary HOME, where the driver finds it.
        subprocess.run([*ray, "get-auth-token", "--generate"], env=variables, check=True, capture_output=True)
        command = [*ray, "start", "--head", "--block", f"--port={port}"]
        command += ["--node-ip-address=127.0.0.1", "--include-dashboard=false", "--disable-usage-stats"]
        command += ["--num-cpus=2", "--num-gpus=0", "--object-store-memory=100000000", f"--temp-dir={self.folder}/r"]
        log = Path(self.folder) / "head.log"
        with log.open("w") as output:
            self.head = subprocess.Popen(command, env=variables, stdout=output, stderr=output, start_new_session=True)
        deadline = time.monotonic() + 120
        while "Ray runtime started" not in log.read_text():
            assert self.head.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        self.address = f"127.0.0.1:{port}"

    def drive(self, *arguments, variables):
        """Without a running cluster, the driver's ray.init starts one."""
        own = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 100_000_000, "_temp_dir": f"{self.folder}/r"}
        options = {"address": self.address or "local", "_node_ip_address": "127.0.0.1", "include_dashboard": False}
        options |= {} if self.address else own
        driver = ["-m", "integrations.verl.ray_driver", json.dumps(options), *arguments]
        return proof.python(*driver, variables=variables | self.variables)

    def close(self):
        if self.head is not None:
            self.head.terminate()
            try:
                self.head.wait(60)
            except subprocess.TimeoutExpired:
                os.killpg(self.head.pid, signal.SIGKILL)


@pytest.fixture
def ray_sandbox():
    # Not tmp_path: Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        sandbox = RaySandbox(folder)
        try:
            yield sandbox
        finally:
            sandbox.close()
