"""`rlguard check -- COMMAND` on commands that reach no trainer. The integration tests run it on real ones."""

import functools
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_cli import RLGUARD, cli

STUBS = {
    "torch": "",
    "torch.optim": "",
    "torch.optim.optimizer": "HOOKS = []\nregister_optimizer_step_pre_hook = HOOKS.append\ndef step(): HOOKS[0]()",
    "torch.autograd": "def backward(): print('went backward')",
    "transformers": "",
    "transformers.trainer": "class Trainer:\n    def save_model(self): print('saved')",
}
DAEMON = """
import subprocess, sys
starter = "import subprocess; print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)"
subprocess.run([sys.executable, "-c", starter])
"""


def check(script, *options, **variables):
    return cli("check", *options, "--", sys.executable, "-c", script, **variables)


@pytest.mark.parametrize("code", [0, 3])
def test_a_command_that_ends_by_itself(code):
    done = check(f"print('its own'); raise SystemExit({code})", "--json")
    assert done.returncode == 2 and json.loads(done.stdout)["result"] == "unchecked"
    assert (
        done.stderr == f"its own\nrlguard check: the command ended without reaching a trainer, with exit code {code}\n"
    )


@pytest.mark.parametrize("switch", ["", "import rlguard; rlguard.install('off')"])
def test_a_loop_of_its_own_takes_no_step(packages, switch):
    script = f"{switch}\nimport torch.autograd, torch.optim.optimizer as o\ntorch.autograd.backward()\n"
    script += "def _init_optim_state(): o.step()\n_init_optim_state(); print('loaded')\n"
    done = check(script + "try: o.step()\nfinally: print('went on')", PYTHONPATH=packages(STUBS), RLGUARD=0)
    assert (done.returncode, done.stdout) == (
        2,
        "went backward\nloaded\n",
    ) and "came to an optimizer step" in done.stderr


def test_a_job_for_a_ray_cluster_is_refused(packages):
    sdk = "ray.dashboard.modules.job.sdk"
    modules = {sdk.rsplit(".", depth)[0]: "" for depth in range(1, 5)}
    modules[sdk] = "class JobSubmissionClient:\n    def __init__(self): print('connected')"
    done = check(f"import {sdk}; {sdk}.JobSubmissionClient()", PYTHONPATH=packages(modules))
    assert (done.returncode, done.stdout) == (2, "") and "train for real" in done.stderr


def test_nothing_is_saved(packages):
    done = check("import transformers.trainer as t; t.Trainer().save_model()", PYTHONPATH=packages(STUBS))
    assert (done.returncode, done.stdout) == (2, "") and "about to save a model" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands over orphans")
@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGINT])
def test_no_process_is_left(ending):
    script = DAEMON + "import time; time.sleep(600)" * bool(ending)
    command = [*RLGUARD, "check", "--", sys.executable, "-c", script]
    # A test run in the background inherits an ignored SIGINT.
    heeding = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=heeding) as checker:
        try:
            daemon = int(checker.stdout.readline())
            if ending:
                checker.send_signal(ending)
            assert checker.wait(60) == (128 + ending if ending else 2)
        finally:
            checker.terminate()
    assert not Path(f"/proc/{daemon}").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--", "no command"),
        ("-- ./missing", "cannot run ./missing"),
        ("--max-length 8 -- true", "only --max-loss and --json"),
        ("--for verl --tokenizer any --max-length 8 -- gone.jsonl", "gone.jsonl does not exist"),
        ("gone.jsonl --for verl", "required: --tokenizer, --max-length"),
    ],
)
def test_the_two_forms_are_told_apart(arguments, cause):
    done = cli("check", *arguments.split())
    assert done.returncode == 2 and cause in done.stderr.splitlines()[-1]
