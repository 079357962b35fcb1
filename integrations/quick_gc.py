"""Imported at the start of every interpreter of a test environment. It acts only in the processes that tests start.

The frameworks ask for a full garbage collection at every turn, and each walks all that importing torch has left. These
processes are short-lived, so what survives one collection is left out of the later ones.
"""

import gc
import os

VARIABLE = "RLGUARD_TEST_QUICK_GC"


def collect_seldom():
    gc.set_threshold(100_000)


def _keep_survivors(phase, details):
    if phase == "stop" and details["generation"] == 2:
        gc.freeze()


if os.environ.get(VARIABLE):
    collect_seldom()
    gc.callbacks.append(_keep_survivors)
