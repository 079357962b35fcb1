"""Builds a release's environment from layers: folders of packages that sessions share.

A layer is named by a hash of its pins, so it is rebuilt only when they change.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nox
from filelock import FileLock

from integrations.releases import TORCH, Release

ROOT = Path(__file__).parent.parent
TEST_TOOLS = ["pytest==9.2.0", "hypothesis==6.177.3", "wrapt==2.5.2"]
DASHBOARD = ["tensorboard==2.22.0", "absl-py==2.5.1", "protobuf==7.37.1"]
"""Enough to write a TensorBoard log and read it back."""
SEARCH = ["optuna==5.1.0", "colorlog==6.12.0"]
IMAGES = ["pillow==13.0.0"]
EXTRAS = ["galore-torch==1.0", "bitsandbytes==0.51.0", "tensorly==0.10.0", "megatron-core==0.16.1"]
"""The frameworks would use them if they could be imported, so only single tests put them on the path."""
QWEN_VISION = ["torchvision==0.28.0", "qwen-vl-utils==0.0.14"]
"""verl reads images with these. Only its tests of images put them on the path."""
VOCABULARIES = ["qwen-agent==0.0.34", "llama-models==0.3.0", "trl==1.20.0"]
"""vocabularies.py reads their data files. TRL also serves the tests that need it beside the newest DeepSpeed."""
# The frameworks' own requirements would pull in flash-attn or vLLM, and skyrl 0.4 declares Python 3.12.
EXACTLY = ["--no-deps", "--ignore-requires-python"]
# dill, which `datasets` hashes with, tells libraries from the user's code by this folder name.
SITE = "site-packages"


def prepare(session: nox.Session, release: Release) -> None:
    pins = (ROOT / "integrations" / "pins" / f"{release.pins}.txt").read_text().split()
    layers = []
    if release.name != release.pins:
        overrides = [f"{release.distribution}=={release.version}", *release.overrides]
        layers.append(_layer(session, release.name, overrides, EXACTLY))
    if release.distribution != release.framework:
        pins = [pin for pin in pins if not pin.startswith(f"{release.framework}==")]
    layers.append(_layer(session, release.pins, pins, EXACTLY))
    layers.append(_layer(session, "tools", TEST_TOOLS, []))
    layers.append(_layer(session, "dashboard", DASHBOARD, EXACTLY))
    layers.append(_layer(session, "search", SEARCH, EXACTLY))
    if release.framework == "trl":
        layers.append(_layer(session, "images", IMAGES, EXACTLY))
    layers.append(_interpreters_own_torch(session) or _layer(session, "torch", [TORCH], []))

    site_packages = Path(_ask(_python(session), "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (site_packages / "layers.pth").write_text("".join(f"{layer}\n" for layer in layers))
    shutil.copy(ROOT / "integrations" / "quick_gc.py", site_packages)
    (site_packages / "quick_gc.pth").write_text("import quick_gc\n")
    for name, packages in (("vocabularies", VOCABULARIES), ("extras", EXTRAS), ("vision", QWEN_VISION)):
        link = Path(session.virtualenv.location) / name
        link.unlink(missing_ok=True)
        link.symlink_to(_layer(session, name, packages, [*EXACTLY, "--no-compile"]))
    session.install("--no-deps", "--editable", ".")


def _layer(session: nox.Session, name: str, pins: list[str], options: list[str]) -> Path:
    python = _python(session)
    interpreter = _ask(python, "import sys; print(sys.implementation.cache_tag)")
    digest = hashlib.sha256(" ".join([interpreter, *pins]).encode()).hexdigest()[:10]
    folder = ROOT / ".nox" / "layers" / f"{name}-{digest}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            session.log(f"installing the layer {name}")
            unfinished = Path(f"{folder}.unfinished")
            shutil.rmtree(unfinished, ignore_errors=True)
            pip = [sys.executable, "-m", "pip", "--python", python, "install", "--target", str(unfinished / SITE)]
            cpu_only = {"DS_BUILD_OPS": "0", "DS_ACCELERATOR": "cpu"}
            session.run_install(*pip, *options, *pins, env=cpu_only, silent=True, external=True, log=False)
            unfinished.rename(folder)
    return folder / SITE


def _interpreters_own_torch(session: nox.Session) -> Path | None:
    """Lets a conda interpreter, or any that has the pinned torch, save a download of several gigabytes."""
    base = _ask(_python(session), "import sys; print(sys._base_executable)")
    code = (
        "import importlib.metadata as m; [print(d.version, d.locate_file('')) for d in m.distributions(name='torch')]"
    )
    version, _, folder = _ask(base, code).partition(" ")
    return Path(folder) if f"torch=={version}".startswith(TORCH) else None


def _python(session: nox.Session) -> str:
    return os.path.abspath(Path(session.bin) / "python")


def _ask(python: str, code: str) -> str:
    return subprocess.check_output([python, "-I", "-c", code], text=True).strip()
