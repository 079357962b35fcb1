"""Renames what the adapters read in the installed release, as a later release might.

Each rename is made in a forked child, which installs rlguard afterwards. The parent must never have installed it, so
conftest.py puts these tests first.
"""

import contextlib
import dataclasses
import functools
import gc
import importlib
import importlib.util
import inspect
import os
import pickle
import sys
import tempfile
import traceback
from collections import Counter
from types import CodeType, FunctionType, ModuleType

import rlguard
from integrations import proof, team
from rlguard import supported
from rlguard.patch import registry, wrappers
from rlguard.patch.targets import Target

_SUFFIX = "_renamed"


@dataclasses.dataclass(frozen=True, order=True)
class Name:
    kind: str
    """It is "class", "function", "parameter" or "local"."""
    path: str
    """The target to which it belongs."""
    old: str


def in_a_child(action):
    with tempfile.TemporaryFile() as answer:
        if not (child := os.fork()):
            try:
                answer.write(pickle.dumps((action(), None)))
            except BaseException:
                answer.write(pickle.dumps((None, traceback.format_exc())))
            finally:
                answer.flush()
                os._exit(0)
        os.waitpid(child, 0)
        answer.seek(0)
        result, error = pickle.load(answer)
    assert not error, error
    return result


@functools.cache
def names_read_by(package):
    """Return each name that the package's adapter and the layers declare, wherever this release has it."""
    packages = [package, *filter(importlib.util.find_spec, supported.LAYERS)]
    bindings = [each for name in packages for each in registry.bindings_of(name)]
    assert all(each.state == "waiting" for each in bindings), "rlguard has been installed in this process before"
    for module in dict.fromkeys(each.target.module for each in bindings):
        with contextlib.suppress(Exception):  # it belongs to another release, or needs a GPU
            importlib.import_module(module)

    def attached():
        rlguard.install()
        # A release may hold a draft or a remnant of another's target. rlguard does not count on that.
        used = [each for each in bindings if each.state == "active" and each.target.is_expected]
        return {name for each in used for name in _names_in(each.target, each.hook)}

    return sorted(in_a_child(attached))


def _names_in(target, hook):
    if target.class_name:
        yield Name("class", f"{target.module}:{target.class_name}", target.class_name)
    if not target.function_name.startswith("__"):  # Python fixes those names
        yield Name("function", target.path, target.function_name)
    yield from (Name("parameter", target.path, each) for each in hook.reads)
    yield from (Name("local", target.path, each) for each in hook.local_names)


@contextlib.contextmanager
def renaming(name):
    """Install rlguard inside this block. After it, the name's old callers reach the renamed thing."""
    target, new = Target(name.path), name.old + _SUFFIX
    if name.kind in ("class", "function"):
        holders = [each for each in _lineage(_owner(target)) if name.old in vars(each)]
        if name.kind == "function":
            function = _function(target)
            function.__code__ = function.__code__.replace(co_name=new)
        for holder in holders:
            setattr(holder, new, vars(holder)[name.old])
            delattr(holder, name.old)
        yield
        for holder in holders:
            setattr(holder, name.old, vars(holder)[new])
    else:
        function = _function(target)
        assert name.old in _variables(function)
        is_parameter = name.old in inspect.signature(function).parameters
        _rename_variables(function, {name.old})
        for layer in _layers(target):
            _rename_in_stored_signature(layer, name.old, new)
        yield
        if is_parameter:
            _translate_keyword(target, name.old, new)


def _owner(target):
    module = sys.modules[target.module]
    found = getattr(module, target.class_name) if target.class_name else module
    # `@ray.remote` leaves an object in the class's place.
    return getattr(vars(found).get("__ray_metadata__"), "modified_class", found)


def _lineage(owner):
    return getattr(owner, "__mro__", [owner])


def _layers(target):
    return wrappers.of(inspect.getattr_static(_owner(target), target.function_name))


def _function(target):
    return _layers(target)[-1]


def _rename_in_stored_signature(function, old, new):
    """Ray stores one on each method of an actor."""
    if stored := vars(function).get("__signature__"):
        parameters = [each.replace(name=new) if each.name == old else each for each in stored.parameters.values()]
        function.__signature__ = stored.replace(parameters=parameters)


def _variables(function):
    """Return its own, and those of the functions that are defined in it."""
    return {name for code in wrappers.code_in(function.__code__) for name in code.co_varnames + code.co_cellvars}


def _parameters(code):
    arguments = inspect.getargs(code)
    return {*arguments.args, arguments.varargs, arguments.varkw}


def _rename_variables(function, names):
    own_parameters = _parameters(function.__code__)

    def rewritten(code, names):
        keys = ("co_varnames", "co_cellvars", "co_freevars")
        fields = {key: tuple(_renamed(each, names) for each in getattr(code, key)) for key in keys}
        # An inner function may take a parameter of the same name, which its callers pass by keyword.
        inner = tuple(
            rewritten(each, names - (own_parameters & _parameters(each))) if isinstance(each, CodeType) else each
            for each in code.co_consts
        )
        return code.replace(**fields, co_consts=inner)

    function.__code__ = rewritten(function.__code__, names)
    if function.__kwdefaults__:
        function.__kwdefaults__ = {_renamed(key, names): value for key, value in function.__kwdefaults__.items()}


def _renamed(name, names):
    return name + _SUFFIX if name in names else name


def _translate_keyword(target, old, new):
    owner = _owner(target)
    found = inspect.getattr_static(owner, target.function_name)
    function = getattr(found, "__func__", found)

    @functools.wraps(function)
    def translating(*args, **kwargs):
        return function(*args, **{new if key == old else key: value for key, value in kwargs.items()})

    # It stands for the framework's own callers, so it must not look like code of the user's.
    home = vars(sys.modules[target.module])
    ours = FunctionType(translating.__code__, home, closure=translating.__closure__)
    functools.update_wrapper(ours, function)
    if isinstance(owner, ModuleType):
        for module in list(sys.modules.values()):
            if type(module) is ModuleType and vars(module).get(target.function_name) is found:
                setattr(module, target.function_name, ours)
    else:
        setattr(owner, target.function_name, ours if found is function else type(found)(ours))


@contextlib.contextmanager
def renaming_undeclared_locals(package):
    """Rename every local variable in the package that no adapter declares. Parameters keep their names."""
    declared = {}
    for name in names_read_by(package):
        if name.kind == "local":
            declared.setdefault(_function(Target(name.path)), set()).add(name.old)
    gc.unfreeze()
    for function in [each for each in gc.get_objects() if type(each) is FunctionType]:
        code = function.__code__
        if wrappers.home(function).partition(".")[0] == package and "locals" not in code.co_names:
            kept = declared.get(function, set()).union(*map(_parameters, wrappers.code_in(code)))
            _rename_variables(function, _variables(function) - kept)
    gc.freeze()
    yield


@dataclasses.dataclass
class Outcome:
    bits: object
    report: dict

    @property
    def findings(self):
        return [each["first"]["message"] for rule in self.report["rules"] for each in rule["findings"]]

    @property
    def actions(self):
        return [(rule["rule"], each["action"]) for rule in self.report["rules"] for each in rule["findings"]]


def outcome_of(action, *changes):
    """Run the action guarded, in a child that has made these changes."""

    def guarded():
        logs = team.new_folder()
        with contextlib.ExitStack() as made:
            for change in changes:
                made.enter_context(change)
            rlguard.install(log_dir=logs)
        result = proof.outcome(action)
        rlguard.uninstall()
        return Outcome(proof.bits(result), team.report_of(logs))

    return in_a_child(guarded)


def _smallest_clean_run():
    with rlguard.Run() as run:
        run.emit(rlguard.Step(number=1, gradient_norm=1.0))


def assert_no_rename_is_clean(package, *, alone):
    """Each rename must turn a clean job into a partly guarded one, whose report gives that name at its target."""
    names = names_read_by(package)
    assert {name.kind for name in names} >= {"class", "function", "parameter"}  # an old release may need no local
    assert outcome_of(_smallest_clean_run).report["verdict"] == "clean"
    unnoticed = []
    for group in [[name] for name in names] if alone else _independent_groups(names):
        report = outcome_of(_smallest_clean_run, *map(renaming, group)).report
        unnoticed += [name for name in group if report["verdict"] != "partly-guarded" or not _is_named(name, report)]
    assert not unnoticed, "\n".join(map(str, unnoticed))


def _independent_groups(names):
    """A child takes long to install rlguard, so one makes many renames, of which no two touch the same thing."""
    groups, seen = {}, Counter()
    for name in names:
        is_variable = name.kind in ("parameter", "local")
        kind, thing = ("variable", _function(Target(name.path))) if is_variable else (name.kind, name.old)
        groups.setdefault((kind, seen[kind, thing]), []).append(name)
        seen[kind, thing] += 1
    return groups.values()


def _is_named(name, report):
    return any(
        f"{target}.".startswith(f"{name.path}.") and reason.endswith(f" {name.old}")
        for target, reason in report["failed_guards"].items()
    )


def names_on_the_path_of(action, package):
    """Return the names at the targets that the action calls, and all locals, as some are read from other frames."""

    def targets():
        rlguard.install()
        proof.outcome(action)
        return [f"{each.target}." for each in rlguard.status() if each.calls]

    names, called = names_read_by(package), in_a_child(targets)
    return [name for name in names if name.kind == "local" or any(each.startswith(f"{name.path}.") for each in called)]


def assert_no_repair_is_wrong(names, action, rule):
    """The action has a fault of that rule. Under each rename, it must end in one of the ways in which it may.

    Those are the right repair, the unguarded run, and the run without that rule, in which a later guard may step in.
    If the repair is out of reach, the rule may also stop the run once it sees the harm.
    """
    bare, right = in_a_child(lambda: proof.bits(proof.outcome(action))), outcome_of(action)
    allowed = (right.bits, bare, in_a_child(lambda: proof.bits(proof.guarded(action, rules={rule: "off"}).result)))
    assert names and rule in [each["rule"] for each in right.report["rules"]]
    wrong = []
    for name in names:
        renamed = outcome_of(action, renaming(name))
        is_stopped = (rule, "raise") in renamed.actions and (rule, "fix") not in renamed.actions
        if not (renamed.bits in allowed or is_stopped) or not _is_named(name, renamed.report):
            wrong.append((name, str(renamed.bits)[:60], renamed.findings))
    assert not wrong, "\n".join(map(str, wrong))


def assert_only_declared_locals_matter(package, action):
    """With all other locals renamed, the action has the same result, findings and watched parts."""
    names_read_by(package)
    right, renamed = outcome_of(action), outcome_of(action, renaming_undeclared_locals(package))
    assert right.findings and not right.report["failed_guards"], right.report
    assert renamed.findings == right.findings
    for key in ("failed_guards", "watched", "unwatched", "verified"):
        assert renamed.report[key] == right.report[key], (key, renamed.report[key])
    assert renamed.bits == right.bits
