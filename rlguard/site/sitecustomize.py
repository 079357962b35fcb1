"""Activates rlguard where its .pth file is not read. Put this folder on PYTHONPATH.

Every interpreter that inherits that variable runs this file, so it uses no recent syntax.
"""

import os
import sys

_HERE = os.path.dirname(os.path.realpath(__file__))


def _run(spec):  # type: ignore[no-untyped-def]
    from importlib.util import module_from_spec

    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)


def _activate() -> None:
    from importlib.machinery import PathFinder

    if "rlguard" not in sys.modules:
        _run(PathFinder.find_spec("rlguard", [os.path.dirname(os.path.dirname(_HERE))]))  # type: ignore[no-untyped-call]
    from rlguard.agent import boot

    boot()


def _run_next_sitecustomize() -> None:
    from importlib.machinery import PathFinder

    # realpath raises for a relative entry once the working directory is gone.
    folders = [os.path.realpath(entry) for entry in sys.path if os.path.isabs(entry)]
    # Only later folders: an earlier sitecustomize may be the one that is running this file.
    later = folders[folders.index(_HERE) :] if _HERE in folders else folders
    spec = PathFinder.find_spec("sitecustomize", [folder for folder in later if folder != _HERE])
    if spec is not None and spec.loader is not None:
        _run(spec)  # type: ignore[no-untyped-call]


if os.environ.get("RLGUARD"):
    try:
        _activate()
    except Exception as error:
        sys.stderr.write("rlguard: " + sys.executable + " runs unguarded: " + repr(error) + "\n")
_run_next_sitecustomize()
