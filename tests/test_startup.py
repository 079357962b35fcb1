"""Activation in real interpreters, installed in each way that the README offers."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import wrapt

from rlguard.core.children import SITE_FOLDER
from tests import toy

ROOT = Path(__file__).parent.parent
PAD_EMPTY = "from trl.trainer.utils import pad; pad([])"
LOADED = "import sys; print(sorted(name for name in sys.modules if name.partition('.')[0] in %r))"


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments)], check=True, capture_output=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "rlguard", folder / "rlguard", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m all"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "--wheel-dir", folder, repository)
    return next(folder.glob("*.whl"))


@pytest.fixture
def stub_trl(tmp_path):
    """A folder with the stub and wrapt, and no rlguard."""
    toy.write_modules(tmp_path / "stub", toy.STUB_TRL)
    shutil.copytree(Path(wrapt.__file__).parent, tmp_path / "stub" / "wrapt")
    return tmp_path / "stub"


@pytest.fixture
def bare_python(tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    return tmp_path / "venv" / "bin" / "python"


@pytest.mark.parametrize("source", ["wheel", "git", "editable"])
def test_each_kind_of_install_activates_and_guards(source, wheel, repository, bare_python, stub_trl, tmp_path):
    what = {"wheel": [wheel], "git": [f"git+{repository.as_uri()}"], "editable": ["--editable", repository]}[source]
    pip("--python", bare_python, "install", "--no-deps", *what)
    options = {"executable": bare_python, "cwd": tmp_path, "PYTHONPATH": stub_trl}
    assert "rlguard[empty-batch]" in toy.python(PAD_EMPTY, RLGUARD=1, **options).stderr
    assert "rlguard[empty-batch]" in toy.python(f"import rlguard; rlguard.install(); {PAD_EMPTY}", **options).stderr
    assert "rlguard" not in toy.python(PAD_EMPTY, **options).stderr
    assert (
        subprocess.run([bare_python.with_name("rlguard"), "doctor"], cwd=tmp_path, capture_output=True).returncode == 0
    )


def test_the_wheel(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("METADATA"))).decode()
        entry_point = archive.read("rlguard-init.start").decode().strip()
    assert {"rlguard-init.pth", "rlguard/py.typed", "rlguard/site/sitecustomize.py"} <= set(names)
    assert [line for line in metadata.splitlines() if "Requires-Dist" in line and "extra" not in line] == [
        "Requires-Dist: wrapt>=1.17"
    ]
    boot = f"import os, pkgutil; os.environ['RLGUARD'] = 'warn'; pkgutil.resolve_name({entry_point!r})()"
    assert toy.python(f"{boot}; from rlguard.core import settings; print(settings.active.mode)").stdout == "warn\n"


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="a .start file always imports its module")
def test_nothing_is_loaded_while_the_variable_is_unset(tmp_path):
    assert toy.python(LOADED % (["rlguard", "wrapt"],), cwd=tmp_path).stdout == "[]\n"


def test_activation_loads_nothing_heavy(tmp_path):
    heavy = LOADED % (["wrapt", "logging", "typing", "dataclasses", "json", "inspect", "re"],)
    assert toy.python(heavy, RLGUARD=1, cwd=tmp_path).stdout == toy.python(heavy, cwd=tmp_path).stdout


def test_a_bad_variable_prints_one_line_and_the_interpreter_runs(stub_trl):
    done = toy.python(PAD_EMPTY, RLGUARD="fxi", PYTHONPATH=stub_trl)
    assert done.stderr.count("did you mean 'fix'") == 1
    assert "action: none" in done.stderr
    assert "GuardError" not in done.stderr


@pytest.mark.parametrize("variables", [{"RLGUARD": "1"}, {}])
def test_the_sitecustomize_folder_activates_and_runs_the_next_one(bare_python, stub_trl, tmp_path, variables):
    (stub_trl / "sitecustomize.py").write_text("print('theirs')\nOWNER = 'them'")
    code = f"import sitecustomize; print(sitecustomize.OWNER); {PAD_EMPTY}"
    path = os.pathsep.join([SITE_FOLDER, str(stub_trl), SITE_FOLDER])
    done = toy.python(code, executable=bare_python, cwd=tmp_path, PYTHONPATH=path, **variables)
    assert done.stdout == "theirs\nthem\n"
    assert ("GuardError" in done.stderr) == bool(variables)


def test_install_reaches_children_where_no_pth_file_is_read(wheel, bare_python, stub_trl, tmp_path):
    pip("install", "--no-deps", "--target", stub_trl, wheel)
    code = f"import rlguard, subprocess, sys; rlguard.install(); subprocess.run([sys.executable, '-c', {PAD_EMPTY!r}])"
    options = {"executable": bare_python, "cwd": tmp_path, "PYTHONPATH": stub_trl}
    assert "GuardError" in toy.python(code, **options).stderr
    doctor = toy.python("from rlguard.cli import main; exit(main(['doctor']))", **options)
    assert doctor.returncode == 1
    assert "first on PYTHONPATH" in doctor.stdout


def test_a_relative_log_folder_stays_put_when_a_child_starts_elsewhere(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    code = "import subprocess, sys; subprocess.run([sys.executable, '-c', ''], cwd='elsewhere')"
    toy.python(code, cwd=tmp_path, RLGUARD=1, RLGUARD_LOG_DIR="logs")
    assert len(list((tmp_path / "logs").iterdir())) == 2


@pytest.mark.parametrize(("value", "lines"), [("1", 1), ("0", 0)])
def test_a_pth_file_that_outlives_its_package(bare_python, tmp_path, value, lines):
    (site_packages,) = bare_python.parent.parent.glob("lib/*/site-packages")
    shutil.copy(Path(SITE_FOLDER) / "init.pth", site_packages / "rlguard-init.pth")
    done = toy.python("print('ran')", executable=bare_python, cwd=tmp_path, RLGUARD=value)
    assert (done.stdout, len(done.stderr.splitlines())) == ("ran\n", lines)
    assert done.stderr.count("runs unguarded") == lines


@pytest.mark.skipif(sys.version_info[:3] == (3, 13, 0), reason="there even `import socket` fails without one")
@pytest.mark.parametrize(("log_dir", "lines"), [("", 0), ("logs", 1)])
@pytest.mark.parametrize("path", ["", f"{SITE_FOLDER}:"], ids=["pth", "sitecustomize"])
def test_a_working_directory_that_is_gone(stub_trl, tmp_path, log_dir, lines, path):
    (tmp_path / "gone").mkdir()
    child = "import trl.trainer.utils as u\ntry: u.pad([])\nexcept Exception as error: print(type(error).__name__)"
    code = f"""
        import os, subprocess, sys
        os.rmdir(os.getcwd())
        os.environ.update(RLGUARD="1", RLGUARD_LOG_DIR={log_dir!r}, PYTHONPATH={f"{path}{stub_trl}"!r})
        subprocess.run([sys.executable, "-c", {child!r}])
    """
    done = toy.python(code, cwd=tmp_path / "gone")
    assert done.stdout == "GuardError\n"
    before_the_finding = done.stderr.partition("rlguard[empty-batch]")[0].splitlines()
    assert len([line for line in before_the_finding if "cannot guard" not in line]) == lines
