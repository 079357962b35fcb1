"""Install, import, reload and uninstall, in every order, on every kind of target."""

import asyncio
import copy
import importlib
import importlib.util
import inspect
import pickle
import sys

import pytest
import wrapt

import rlguard
from rlguard import supported
from rlguard.patch import releases
from rlguard.patch.guard import RUN
from tests import stubs, toy

ORDERS = {
    "install import": True,
    "import install": True,
    "install install import install": True,
    "install import reload": True,
    "import install reload reload": True,
    "install import uninstall": False,
    "install uninstall import": False,
    "import install uninstall reload": False,
    "install import uninstall install": True,
    "install uninstall import install": True,
    "install import uninstall reload install": True,
    "import": False,
}
KINDS = {
    "function": lambda core, rows: core.total(rows),
    "keyword": lambda core, rows: core.total(rows=rows),
    "imported by name": lambda core, rows: sys.modules["toyrl.user"].total(rows),
    "coroutine": lambda core, rows: asyncio.run(core.total_later(rows)),
    "method": lambda core, rows: core.Batch().method(rows),
    "static method": lambda core, rows: core.Batch().static(rows),
    "class method": lambda core, rows: core.Batch.of_class(rows),
}


def perform(order, load):
    steps = {
        "install": rlguard.install,
        "uninstall": rlguard.uninstall,
        "import": load,
        "reload": lambda: [importlib.reload(module) for module in load()],
    }
    for step in order.split():
        steps[step]()


def states(prefix):
    return {each.target: each for each in rlguard.status() if each.target.startswith(f"{prefix}.core")}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", ORDERS)
def test_every_kind_of_target(toyrl, order, kind):
    perform(order, lambda: [importlib.import_module(name) for name in ("toyrl.core", "toyrl.user")])
    assert KINDS[kind](sys.modules["toyrl.core"], [5, -1]) == (5 if ORDERS[order] else 4)
    assert sum(each.calls for each in states("toyrl").values()) == ORDERS[order]


@pytest.mark.parametrize("package", supported.PACKAGES)
@pytest.mark.parametrize("order", ORDERS)
def test_every_real_guard(packages, set_hooks, order, package):
    packages(stubs.modules_for(package))
    seen = []

    def check(call):
        seen.append(call._binding)
        yield RUN

    set_hooks(stubs.bindings_around(package), check)
    perform(order, lambda: stubs.import_all(package))
    for binding in stubs.wrapped_in(package):
        seen.clear()
        assert stubs.call(binding, 7) == ([7], [7])
        assert seen.count(binding) == ORDERS[order], binding.status()


def test_install_and_status_import_no_framework(toyrl):
    rlguard.install()
    assert {each.state for each in rlguard.status()} == {"waiting"}
    assert not {*supported.PACKAGES, "torch", "numpy", "datasets", "transformers"} & set(sys.modules)


def test_a_package_that_was_absent_at_first_is_guarded_once_it_is_there(packages):
    rlguard.install()
    assert importlib.util.find_spec("trl") is importlib.util.find_spec("trl") is None
    packages(toy.STUB_TRL)
    with pytest.raises(rlguard.GuardError):
        importlib.import_module("trl.trainer.utils").pad([])


def test_status_marks_a_late_install(toyrl):
    import toyrl.core  # noqa: F401

    rlguard.install()
    assert all(each.state == "active" and "late" in each.reason for each in states("toyrl").values())


def test_install_from_inside_a_half_imported_module(toyrl, packages, capsys):
    source = (toyrl / "toyrl" / "core" / "__init__.py").read_text()
    packages({"toyrl.core": f"import rlguard\nrlguard.install()\n{source}"})
    import toyrl.core
    import toyrl.user

    assert toyrl.user.total([5, -1]) == 5
    assert "cannot guard" not in capsys.readouterr().err


def test_a_guarded_function_pickles_copies_and_looks_like_the_original(toyrl):
    rlguard.install()
    from toyrl import core

    for function in (core.total, core.total_later, core.Batch.static, core.Batch.method):
        assert pickle.loads(pickle.dumps(function)) is function
        assert copy.deepcopy(function) is function
    assert str(inspect.signature(core.total)) == "(rows, scale=1)"
    assert core.total.__doc__ == "Adds the rows."
    assert inspect.iscoroutinefunction(core.total_later)
    assert "Watched" not in repr(core.__spec__.loader)


def test_uninstall_leaves_other_peoples_wrappers(toyrl):
    rlguard.install()
    from toyrl import core

    wrapt.wrap_function_wrapper(core, "total", lambda wrapped, _, args, kwargs: wrapped(*args, **kwargs) + 100)
    rlguard.uninstall()
    assert core.total([5, -1]) == 104
    rlguard.install()
    assert core.total([5, -1]) == 105
    assert states("toyrl")["toyrl.core:total"].calls == 1


def test_wrapts_own_import_hook_still_fires(toyrl):
    rlguard.install()
    seen = []
    wrapt.register_post_import_hook(seen.append, "toyrl.core")
    from toyrl import core

    assert seen == [core]
    assert core.total([5, -1]) == 5


@pytest.mark.parametrize("source", ["def renamed(rows): return 1", "def total(batch): return 1", "total = 1"])
def test_a_target_that_has_moved_costs_one_warning(toyrl, packages, capsys, source):
    whole = (toyrl / "toyrl" / "core" / "__init__.py").read_text()
    packages({"toyrl.core": f"{whole}\ndel total\n{source}"})
    perform("install import reload", lambda: [importlib.import_module("toyrl.core")])
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot guard toyrl.core:total" in line
    assert states("toyrl")["toyrl.core:total"].state == "failed"
    assert sys.modules["toyrl.core"].Batch.static([5, -1]) == 5


@pytest.mark.parametrize(("version", "warned"), [("0.23.0", True), ("0.9.6", False), (None, False)])
def test_a_missing_module_is_a_warning_only_in_a_release_that_should_have_it(
    packages, monkeypatch, capsys, version, warned
):
    packages({name: source for name, source in stubs.modules_for("trl").items() if "grpo_trainer" not in name})
    monkeypatch.setattr(releases, "version", lambda package: version)
    rlguard.install()
    importlib.import_module("trl")
    assert capsys.readouterr().err.count("cannot guard trl.trainer.grpo_trainer") == warned


def test_a_local_name_that_a_guard_reads_is_checked_when_it_attaches(packages, capsys):
    modules = stubs.modules_for("trl")
    name = "trl.trainer.grpo_trainer"
    packages(modules | {name: modules[name].replace("all_process_advantages", "renamed")})
    rlguard.install()
    importlib.import_module(name)
    statuses = [
        each for each in rlguard.status() if each.target.endswith("GRPOTrainer._generate_and_score_completions")
    ]
    (status,) = [each for each in statuses if each.state != "active"]
    assert "no-signal" in status.rules
    assert "no local variable all_process_advantages" in status.reason


@pytest.mark.parametrize("order", ["install import", "import install"])
@pytest.mark.parametrize("name", ["ray", "trl", "verl"])
@pytest.mark.parametrize("form", ["{}.py", "{}/__init__.py"])
def test_a_users_own_module_with_a_frameworks_name(packages, monkeypatch, capsys, order, name, form):
    path = packages({name: ""}) / form.format(name)
    (path.parent / name / "__init__.py" if form == "{}.py" else path).unlink()
    path.write_text("def trace(): return 'theirs'")
    monkeypatch.setattr(releases, "version", lambda package: "9.9")  # the real one is installed as well
    perform(order, lambda: [importlib.import_module(name)])
    assert sys.modules[name].trace() == "theirs"
    assert capsys.readouterr().err == ""


def test_an_import_error_in_the_framework_is_its_own(toyrl, packages):
    packages({"toyrl.core": "raise KeyError('theirs')"})
    rlguard.install()
    with pytest.raises(KeyError, match="theirs"):
        importlib.import_module("toyrl.core")
