"""Activation by the RLGUARD variable, at interpreter start."""

import os

_booted = False


def boot() -> None:
    """Called by the .pth file (twice in a venv), the .start file and sitecustomize."""
    global _booted
    if _booted or not os.environ.get("RLGUARD", "").strip():
        return
    _booted = True
    from rlguard.runtime import agent, settings

    if settings.REHEARSAL_FOLDER:
        from rlguard.runtime import rehearsal

        rehearsal.arm()
    if settings.switched_off(os.environ):
        return
    chosen = settings.resolve(os.environ)
    for name in (settings.LOG_DIR, settings.PLUGINS):
        if os.environ.get(name):  # Hydra and Ray change the working directory, so children need absolute paths
            os.environ[name] = chosen.variables().get(name, "")
    agent.start(chosen)
