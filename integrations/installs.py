"""Installs the wheel, and the last commit by its git URL, outside the checkout. Each must guard a real TRL run.

The wheel comes with the extra `html`, and must also make that run's page.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import rlguard
from integrations import proof

SCRIPT = """
import sys
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

assert sys.modules["rlguard"].__file__.startswith(sys.prefix)
pairs = [{"prompt": "Which way?", "chosen": " left", "rejected": side} for side in (" right", " up", " left")]
settings = DPOConfig("out", use_cpu=True, bf16=False, max_steps=1, report_to="none", save_strategy="no")
model, tokenizer = (each.from_pretrained(sys.argv[1]) for each in (AutoModelForCausalLM, AutoTokenizer))
trainer = DPOTrainer(model=model, args=settings, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer)
trainer.train()
assert len(trainer.train_dataset) == 2
"""


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def guards_a_run(source, folder):
    run(sys.executable, "-m", "venv", folder)
    python, command = folder / "bin" / "python", folder / "bin" / "rlguard"
    run(python, "-m", "pip", "install", source, cwd=folder)
    site_packages = run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'), end='')")
    shutil.copy(Path(sysconfig.get_path("purelib"), "layers.pth"), site_packages)
    variables = os.environ | {"RLGUARD": "1", "RLGUARD_LOG_DIR": "logs", "PYTHONPATH": ""}
    run(python, "-c", SCRIPT, proof.model_folder(), cwd=folder, env=variables)
    report = json.loads(run(command, "report", "logs", "--json", cwd=folder))
    assert [each["rule"] for each in report["rules"]] == ["identical-pair"] and not report["failed_guards"], report
    assert run(command, "--version") == f"rlguard {rlguard.__version__}\n"
    print(f"{source}: installs, and guards a DPO run")


def makes_its_page(folder):
    run(folder / "bin" / "rlguard", "report", "logs", "--html", "run.html", cwd=folder)
    page = (folder / "run.html").read_text()
    assert "identical-pair" in page and "data:image/svg+xml" in page
    print("and it makes the run's page")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", scratch, proof.ROOT)
        guards_a_run(f"{next(Path(scratch).glob('*.whl'))}[html]", Path(scratch, "from-wheel"))
        makes_its_page(Path(scratch, "from-wheel"))
        guards_a_run(f"git+{proof.ROOT.as_uri()}", Path(scratch, "from-git"))
