import json
import os
import signal
import subprocess
import sys

import pytest

import rlguard
from rlguard.rules.catalogue import RULES
from tests import stubs, toy

RLGUARD = [sys.executable, "-m", "rlguard"]


def cli(*arguments, **variables):
    variables = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run([*RLGUARD, *map(str, arguments)], env=variables, capture_output=True, text=True, timeout=60)
    assert "stands down" not in done.stderr
    return done


def test_help_and_version():
    assert all(name in cli("--help").stdout for name in ("run", "check", "doctor", "report", "explain"))
    assert cli("check", "--help").returncode == 0
    assert cli("--version").stdout == f"rlguard {rlguard.__version__}\n"


@pytest.mark.parametrize(
    "arguments", ["", "fly", "run", "run --mode loud -- true", "report", "explain nope", "check x"]
)
def test_a_usage_error_exits_2(arguments):
    done = cli(*arguments.split())
    assert done.returncode == 2
    assert done.stderr and "Traceback" not in done.stderr


def test_explain():
    assert [line.split()[0] for line in cli("explain").stdout.splitlines()] == list(RULES)
    text = cli("explain", "Identical-Pair").stdout
    assert all(part in text for part in ("What goes wrong", "Why it matters", "What to change", "issues/1311"))
    assert "'identical-pair'" in cli("explain", "identical_pairs").stderr


def test_run_guards_passes_on_the_exit_code_and_sums_up(packages, tmp_path):
    root = packages(toy.STUB_TRL)
    script = "from trl.trainer.utils import pad\ntry: pad([])\nexcept ValueError as e: print(type(e).__name__)\nexit(7)"
    for mode, error in (("fix", "GuardError"), ("warn", "ValueError")):
        done = cli(
            "run", "--mode", mode, "--log-dir", tmp_path / "l", "--", sys.executable, "-c", script, PYTHONPATH=root
        )
        assert (done.returncode, done.stdout) == (7, f"{error}\n")
        assert "): seen 1 time\n" in done.stderr
    assert len(list((tmp_path / "l").iterdir())) == 4  # each `rlguard run` has a file of its own


def test_run_keeps_the_commands_own_arguments_and_says_when_nothing_was_guarded():
    done = cli("run", "--", "echo", "--mode", "--", "a b;$HOME")
    assert done.stdout == "--mode -- a b;$HOME\n"
    assert "no guard ever ran" in done.stderr


def test_run_of_a_missing_command():
    done = cli("run", "--", "no-such-command")
    assert done.returncode == 127
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
@pytest.mark.parametrize("handled", [True, False])
def test_run_passes_on_signals(number, handled):
    handler = "lambda *_: exit(42)" if handled else "signal.SIG_DFL"
    script = f"import signal, time; signal.signal({int(number)}, {handler}); print(flush=True); time.sleep(30)"
    with subprocess.Popen(
        [*RLGUARD, "run", "--", sys.executable, "-c", script],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # a background job inherits SIGINT ignored
    ) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(20) == (42 if handled else 128 + number)
        assert b"rlguard:" in process.stderr.read()


def test_doctor_without_frameworks():
    done = cli("doctor", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["activation"]["works"]) == (0, True)
    assert not any(framework["installed"] for framework in result["frameworks"])
    assert cli("doctor", RLGUARD=0).returncode == 1


@pytest.mark.parametrize(("renamed", "code"), [("collate_fn", 0), ("collate", 1)])
def test_doctor_exits_1_when_a_target_has_moved(packages, renamed, code):
    modules = {name: source.replace("collate_fn", renamed) for name, source in stubs.modules_for("verl").items()}
    done = cli("doctor", PYTHONPATH=packages(modules | {"verl": "print('chatter')"}))
    assert done.returncode == code
    assert ("has no function collate_fn" in done.stdout) == bool(code)
    assert "chatter" not in done.stdout and len(done.stdout.splitlines()) <= 14, done.stdout


def test_doctor_exits_1_when_a_framework_does_not_import(packages):
    done = cli("doctor", PYTHONPATH=packages({"verl": "import flash_attn"}))
    assert done.returncode == 1
    assert "No module named 'flash_attn'" in done.stdout


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("gone.jsonl", None, "does not exist"),
        ("blank.JSONL", b"\xef\xbb\xbf\r\n\r\n", "is empty"),
        ("list.json", b"[]", "is empty"),
        ("sheet.xlsx", b"PK", "must end in"),
        ("good.jsonl", b'{"chosen": "a"}', "trl is not installed"),
    ],
)
def test_check_refuses_in_one_line(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    done = cli("check", tmp_path / name, "--for", "trl-dpo", "--tokenizer", "any", "--max-length", "8")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert cause in line


@pytest.mark.parametrize(
    "option", ["--max-length=0", "--max-length=a", "--max-loss=0.05", "--max-loss=101%", "--sample=-1"]
)
def test_check_refuses_bad_numbers(option):
    done = cli("check", "x.jsonl", "--for", "verl", "--tokenizer", "any", "--max-length", "8", option)
    assert done.returncode == 2
    assert option.partition("=")[0] in done.stderr.splitlines()[-1]
