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
    if os.environ.get(settings.LOG_DIR):
        # Hydra and Ray change the working directory, so children need the absolute path.
        os.environ[settings.LOG_DIR] = chosen.log_dir or ""
    agent.start(chosen)
