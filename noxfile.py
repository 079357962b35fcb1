"""The tasks behind the Makefile."""

import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))

from integrations.environments import TEST_TOOLS, prepare
from integrations.releases import RELEASES, WITH_LONG_TAIL, newest, sweep_marks

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True
nox.options.download_python = "never"

RESULTS = "integrations/results"
LONGEST_FIRST = ("verl", "openrlhf", "trl", "axolotl", "swift", "llamafactory", "unsloth", "skyrl")
PAGE_TOOLS = ("jinja2==3.1.6", "matplotlib==3.11.2")
BY_NAME = {release.name: release for release in RELEASES}


def releases(in_ci_only):
    chosen = [release for release in RELEASES if release.in_ci or not in_ci_only]
    # The longest start first, so that no core is left idle at the end.
    chosen = sorted(chosen, key=lambda each: LONGEST_FIRST.index(each.framework))
    return nox.parametrize("python,name", [nox.param(each.python, each.name, id=each.name) for each in chosen])


@nox.session
def lint(session):
    session.install("ruff==0.17.8", "mypy==2.5.0", "wrapt==2.5.2", *PAGE_TOOLS)
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")


@nox.session(allow_parallel=True)
def unit(session):
    session.install(*TEST_TOOLS, *PAGE_TOOLS, "--editable", ".")
    session.run("pytest", "tests", *session.posargs)


@nox.session(allow_parallel=True)
@nox.parametrize("python,wrapt", [("3.10", "1.17.3"), ("3.13", "1.17.3"), ("3.13", "2.5.2")])
def portability(session, wrapt):
    session.install("pytest", "hypothesis", f"wrapt=={wrapt}", "--editable", ".[html]")
    session.run("pytest", "tests", *session.posargs)


def run_tests(session, release, marks, results):
    prepare(session, release)
    tests = f"integrations/{release.framework}"
    session.run("python", "-m", "pytest", tests, "-m", marks, f"--results={results}", *session.posargs)


@nox.session(allow_parallel=True)
@releases(in_ci_only=True)
def integration(session, name):
    run_tests(session, BY_NAME[name], "not long_tail", f"{session.virtualenv.location}/results.json")


@nox.session(allow_parallel=True)
@releases(in_ci_only=False)
def sweep(session, name):
    release = BY_NAME[name]
    run_tests(session, release, sweep_marks(release), f"{RESULTS}/{name}.json")


@nox.session(allow_parallel=True)
@nox.parametrize("framework", WITH_LONG_TAIL)
def long_tail(session, framework):
    release = newest(framework)
    run_tests(session, release, "long_tail", f"{RESULTS}/{release.name}-long-tail.json")


@nox.session
def demo(session):
    prepare(session, newest("trl"))
    session.install(*PAGE_TOOLS)
    session.run("python", "-m", "integrations.demo")


@nox.session(allow_parallel=True)
def installs(session):
    prepare(session, newest("trl"))
    session.run("python", "-m", "integrations.installs")


@nox.session
def soak(session):
    prepare(session, newest("trl"))
    session.run("python", "-m", "integrations.soak", *session.posargs)


@nox.session
@nox.parametrize("name", ["trl-1.20.0", "verl-0.9.1", "verl-0.5.0", "openrlhf-0.11.2"])
def bench(session, name):
    release = BY_NAME[name]
    prepare(session, release)
    session.run("python", "-m", f"integrations.benchmarks.{release.framework}_cost", *session.posargs)
    if release.framework == "trl":
        session.run("python", "-m", "integrations.benchmarks.agent_cost")
    if release.framework == "openrlhf":
        session.run("python", "-m", "integrations.benchmarks.check_cost", *session.posargs)
        session.run("python", "-m", "integrations.benchmarks.save_cost")


@nox.session
def bench_start(session):
    session.install("--force-reinstall", ".")
    session.run("python", "-m", "integrations.benchmarks.start_cost")
    session.run("python", "-m", "integrations.benchmarks.ranks_cost")
    session.install(*PAGE_TOOLS)
    session.run("python", "-m", "integrations.benchmarks.page_cost")


@nox.session
def docs(session):
    session.install("--editable", ".")
    session.run("python", "-m", "integrations.generate_docs")
