import os
import subprocess
import sys
import tempfile

from integrations.benchmarks.ratios import compare

if __name__ == "__main__":
    unset = {name: value for name, value in os.environ.items() if not name.startswith("RLGUARD")}
    with tempfile.TemporaryDirectory() as elsewhere:

        def start(code="", **variables):
            return subprocess.check_output(
                [sys.executable, "-c", code], env=unset | variables, cwd=elsewhere, text=True
            )

        loaded = "import sys; print(sum(name.startswith('rlguard') for name in sys.modules))"
        print(f"rlguard modules loaded with RLGUARD unset: {start(loaded)}", end="")
        compare("interpreter start, RLGUARD=1", start, lambda: start(RLGUARD="1"), target=1.15)
