"""Show which frameworks are here, whether each guard attaches, and whether RLGUARD=1 works."""

import argparse
import contextlib
import importlib
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import rlguard
from rlguard import agent, supported
from rlguard.cli._quiet import silenced
from rlguard.core import children, settings
from rlguard.output.log import printable
from rlguard.patch import registry, releases
from rlguard.patch.binding import Binding
from rlguard.rules.base import counted, listing

_NO_IMPORT = "its module does not import here"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with the state of each guard")


def execute(options: argparse.Namespace) -> int:
    with silenced():
        frameworks = survey()
    activation = _activation()
    healthy = activation["works"] and all(framework["ok"] for framework in frameworks)
    result = {
        "ok": healthy,
        "rlguard": rlguard.__version__,
        "python": sys.version.split()[0],
        "activation": activation,
        "frameworks": frameworks,
    }
    print(json.dumps(result, indent=2) if options.json else "\n".join(map(printable, _lines(result))))
    return 0 if healthy else 1


def survey() -> list[dict[str, Any]]:
    """Imports every guarded module of every framework that is installed."""
    agent.start(settings.Settings("warn", {}, None))
    return [_framework(package) for package in supported.PACKAGES]


def _framework(package: str) -> dict[str, Any]:
    spec = importlib.util.find_spec(package)
    # A mere folder of that name, such as a clone's top level, imports as a namespace package.
    installed = spec is not None and (spec.origin is not None or releases.version(package) is not None)
    bindings = registry.bindings_of(package) if installed else []
    found = [_guard(binding) for binding in bindings]
    # A target in another package attaches even if this one does not import.
    attached = any(binding.state == "active" and not binding.target.framework for binding in bindings)
    return {
        "name": package,
        "installed": installed,
        "version": releases.version(package) if installed else None,
        "ok": not installed or (attached and all(guard["state"] != "failed" for guard in found)),
        "guards": found,
    }


def _guard(binding: Binding) -> dict[str, Any]:
    failure = ""
    try:
        importlib.import_module(binding.target.package)
        if binding.state == "waiting":
            importlib.import_module(binding.target.module)
    except (Exception, SystemExit) as error:
        failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
    agent.watch.catch_up()
    status = binding.status()
    state, reason = status.state, status.reason
    if state == "waiting":  # no run can use a module that does not import, so none goes unguarded
        state, reason = "skipped", f"{_NO_IMPORT} ({failure})"
    return {"target": status.target, "rules": list(status.rules), "state": state, "reason": reason}


def _activation() -> dict[str, Any]:
    if settings.switched_off(os.environ):
        return {"works": False, "reason": f"RLGUARD={os.environ[settings.MODE]} switches rlguard off; unset it"}
    variables = {name: value for name, value in os.environ.items() if name not in settings.VARIABLES}
    probe = "import sys; sys.exit(getattr(sys.modules.get('rlguard.core.settings'), 'active', None) is None)"
    with contextlib.suppress(OSError):
        if not subprocess.run([sys.executable, "-c", probe], env=variables | {settings.MODE: "1"}).returncode:
            return {"works": True, "reason": ""}
    advice = f"put {children.SITE_FOLDER} first on PYTHONPATH, or use `rlguard run` or rlguard.install()"
    return {"works": False, "reason": f"a new interpreter did not load rlguard; {advice}"}


def _lines(result: dict[str, Any]) -> Iterator[str]:
    yield f"rlguard {result['rlguard']} on Python {result['python']}"
    activation = result["activation"]
    yield "RLGUARD=1: " + ("works" if activation["works"] else f"DOES NOT WORK: {activation['reason']}")
    for framework in result["frameworks"]:
        if framework["name"] in supported.LAYERS and not framework["installed"]:
            continue
        version = (framework["version"] or "(version unknown)") if framework["installed"] else "not installed"
        yield f"{framework['name']}: {version}"
        yield from _guards_in_short(framework["guards"])
    if not any(framework["installed"] for framework in result["frameworks"]):
        yield "No framework is installed here. Run this in the environment that trains."
    yield "Result: " + ("ok" if result["ok"] else "something that should be guarded is not")


def _guards_in_short(guards: list[dict[str, Any]]) -> Iterator[str]:
    """Count the targets that attach, and name what needs a look. --json has each guard."""
    failed = {(each["target"], each["reason"]): None for each in guards if each["state"] == "failed"}
    attached = {each["target"] for each in guards if each["state"] == "active"} - {target for target, _ in failed}
    if guards:
        yield f"  attached to {counted(len(attached), 'function')}"
    yield from (f"  failed  {target}: {reason}" for target, reason in failed)
    unimported: dict[str, dict[str, None]] = {}
    for each in guards:
        if each["reason"].startswith(_NO_IMPORT):
            unimported.setdefault(each["reason"], {})[each["target"].partition(":")[0]] = None
    yield from (f"  skipped {listing(list(modules), 2)}: {reason}" for reason, modules in unimported.items())
