"""Who may import whom. Imports inside functions and under TYPE_CHECKING count like any other."""

import ast
import graphlib
import re
import sys
from pathlib import Path

import pytest

import rlguard
from rlguard import supported

ROOT = Path(rlguard.__file__).parent
SOURCES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in ROOT.rglob("*.py")
}
RUNTIME = ("rlguard.core", "rlguard.patch", "rlguard.output")
BELOW_THE_RUNTIME = ("rlguard._version", "rlguard.events", "rlguard.rules", "rlguard.supported", "wrapt")


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape these checks"
            members = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (member if member in SOURCES else node.module for member in members)


def within(name, *packages):
    return any(name == package or name.startswith(f"{package}.") for package in packages)


def test_there_is_no_import_cycle():
    graph = {name: set(imports(tree)) & SOURCES.keys() for name, tree in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES) > 50


@pytest.mark.parametrize(
    ("part", "allowed"),
    [
        ("rlguard.events", []),
        ("rlguard.rules", ["rlguard.events", "rlguard.rules"]),
        *((part, [*RUNTIME, *BELOW_THE_RUNTIME]) for part in RUNTIME),
    ],
)
def test_frameworks_stay_out_of_the_events_the_rules_and_the_runtime(part, allowed):
    imported = {each for name, tree in SOURCES.items() if within(name, part) for each in imports(tree)}
    assert imported and [each for each in imported if not within(each, *allowed, *sys.stdlib_module_names)] == []


def words_in(tree):
    """Give every name and every text of the code. Docstrings may use a framework as an example."""
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and id(node) not in docstrings:
            yield str(node.value)
        yield from (str(getattr(node, field)) for field in ("id", "attr", "name", "arg") if hasattr(node, field))


def test_the_runtime_names_no_framework():
    names = re.compile(rf"(?<![a-z])({'|'.join([*supported.PACKAGES, 'accelerate', 'peft'])})(?![a-z])", re.I)
    words = [
        (name, word)
        for name, tree in SOURCES.items()
        if within(name, "rlguard.events", *RUNTIME)
        for word in words_in(tree)
    ]
    assert len(words) > 5000 and [each for each in words if names.search(each[1])] == []


def test_a_layer_imports_no_frameworks_adapter_and_no_framework_imports_another():
    for name, tree in SOURCES.items():
        others = [home for home in supported.FRAMEWORKS.values() if not within(name, home)]
        if within(name, "rlguard.adapters"):
            assert [each for each in imports(tree) if within(each, *others)] == [], name


def test_no_guard_imports_another_or_keeps_state_in_its_module():
    """Helpers start with an underscore. State goes into the runtime's `call.memory` or `call.notes`."""
    for name, tree in SOURCES.items():
        if within(name, "rlguard.adapters"):
            modules = [each for each in imports(tree) if each.startswith("rlguard.adapters.")]
            assert [each for each in modules if not each.rpartition(".")[2].startswith("_")] == [], name
            values = [ast.unparse(node.value) for node in tree.body if isinstance(node, (ast.Assign, ast.AnnAssign))]
            assert [each for each in values if re.fullmatch(r"\{\}|\[\]|set\(\)|.*Weak\w+\(\)", each)] == [], name
