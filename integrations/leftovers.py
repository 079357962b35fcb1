"""`python -m` this with rlguard's arguments. It runs rlguard, and says if any process outlives it."""

import ctypes
import os
import subprocess
import sys

_PR_SET_CHILD_SUBREAPER = 36

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans then come to this process
    code = subprocess.call([sys.executable, "-m", "rlguard", *sys.argv[1:]])
    try:
        os.waitpid(-1, os.WNOHANG)
        sys.exit("a process was left behind")
    except ChildProcessError:
        sys.exit(code)
