"""Runs the command, and reads what it left. Flags are dotted, with __ for the dot."""

import ast
import contextlib
import dataclasses
import json
import logging
import os
import re
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import transformers
from safetensors.torch import load_file

from integrations import checking, jobs, proof, ray_sandbox, unstable
from integrations.openrlhf import no_cuda, vllm_on_cpu
from integrations.openrlhf.ppo_ray import one_process
from integrations.openrlhf.rig import VERSION, command_line

HERE = Path(__file__).parent
AGENT = {"train__agent_func_path": HERE / "agent.py"}
HAS_EXECUTORS = VERSION >= (0, 9)
RUNS_HERE = proof.needs(VERSION >= (0, 8, 11), "--attn_implementation flag, which a CPU needs")
WITH_EXECUTORS = proof.needs(HAS_EXECUTORS, "executor that scores each response")
_JOB = {
    **{f"{model}.num_gpus_per_node": 1 for model in ("actor", "ref", "critic", "reward")},
    "vllm.num_engines": 1,
    "ds.attn_implementation": "eager",
    # On ZeRO-2, the DeepSpeed of 0.8.11 loses gradients in every run.
    "ds.zero_stage": 2 if HAS_EXECUTORS else 1,
    "data.label_key": "label",
    **({"data.max_len": 32} if HAS_EXECUTORS else {"prompt_max_len": 24, "generate_max_len": 8}),
    "rollout.batch_size": 4,
    "rollout.n_samples_per_prompt": 4,
    "rollout.micro_batch_size": 4,
    "train.batch_size": 16,
    "train.micro_batch_size": 4,
    "algo.advantage.estimator": "group_norm",
    "algo.kl.init_coef": 0,
    "actor.adam.lr": 1e-2,
    "actor.lr_warmup_ratio": 0,
    "reward.remote_url": HERE / "reward.py",
}


def rows(*labels, size=8):
    """The labels go to rows 1, 2 and so on. The loop shuffles them."""
    labels = ["none", *labels, *["none"] * size][:size]
    return [{"input": f"Door {number}?", "label": label} for number, label in enumerate(labels)]


def every_row(label, size=8):
    return [row | {"label": label} for row in rows(size=size)]


@dataclasses.dataclass
class Trained:
    weights: dict | None
    steps: dict
    """The logged numbers, by step."""

    @property
    def is_finite(self):
        return all(weight.isfinite().all() for weight in self.weights.values())

    @property
    def has_moved(self):
        start = load_file(Path(proof.model_folder(), "model.safetensors"))
        return any(not self.weights[name].equal(weight.to(self.weights[name].dtype)) for name, weight in start.items())


def in_one_process(data, **flags):
    """An action that gives a Trained."""

    def action():
        folder, arguments = _prepare(data, flags)
        with (
            one_process.instead_of_ray(),
            no_cuda.replaced(),
            no_cuda.unpacked(),
            _log_of("openrlhf.trainer.ppo_trainer") as lines,
            mock.patch.dict(os.environ, {vllm_on_cpu.FOLDER: str(folder)}),
            mock.patch.object(sys, "argv", ["train_ppo_ray", *arguments]),
        ):
            transformers.set_seed(0)
            runpy.run_module("openrlhf.cli.train_ppo_ray", run_name="__main__")
        return _read(folder, "\n".join(lines))

    return action


def on_ray(data, *, guarded, rules="", timeout=600, bad_passes="", more=None, **flags):
    """Gives a Job, whose `result` is a Trained."""
    folder, arguments = _prepare(data, flags)
    variables = {"PYTHONPATH": proof.ROOT, vllm_on_cpu.FOLDER: folder, "RAY_DEDUP_LOGS": 0, "PYTHONUNBUFFERED": 1}
    variables |= jobs.guarding(folder, rules) if guarded else {}
    variables |= {unstable.VARIABLE: bad_passes} if bad_passes else {}
    variables |= more or {}
    with ray_sandbox.opened() as sandbox:
        options = json.dumps(sandbox.init_options(cpus=8, gpus=8))
        done = sandbox.python("-m", f"{__package__}.on_ray", options, *arguments, variables=variables, timeout=timeout)
    return jobs.Job.of(done, folder, _read(folder, done.stdout + done.stderr))


def checked_on_ray(data, **flags):
    """Under `rlguard check`. Gives the finished process, what it printed, and the job's folder."""
    folder, arguments = _prepare(data, flags)
    with ray_sandbox.opened() as sandbox:
        words = ["-m", f"{__package__}.on_ray", json.dumps(sandbox.init_options(cpus=8, gpus=8)), *arguments]
        variables = {"PYTHONPATH": proof.ROOT, vllm_on_cpu.FOLDER: folder}
        return *checking.command(*words, run=sandbox.python, variables=variables), folder


def _prepare(data, flags):
    folder = Path(tempfile.mkdtemp(dir=proof.SCRATCH.name))
    settings = _JOB | {
        "actor.model_name_or_path": proof.model_folder(),
        "data.prompt_dataset": checking.write_jsonl(folder / "prompts.jsonl", data),
        "ckpt.output_dir": folder / "saved",
        "ckpt.path": folder / "checkpoints",
    }
    return folder, command_line(settings | {name.replace("__", "."): value for name, value in flags.items()})


def _read(folder, log):
    steps = {}
    for step, numbers in re.findall(r"Global step (\d+): (\{.*\})", log):
        numbers = ast.literal_eval(re.sub(r"(?<=: )(-?inf|nan)\b", r"'\1'", numbers))
        steps[int(step)] = {
            name: float(numbers[name])
            for name in sorted(numbers)
            if not name.startswith("timing/") and numbers[name] is not None
        }
    saved = folder / "saved" / "model.safetensors"
    return Trained(load_file(saved) if saved.exists() else None, steps)


@contextlib.contextmanager
def _log_of(name):
    lines = []

    def note(record):
        lines.append(record.getMessage())
        return True

    logging.getLogger(name).addFilter(note)
    try:
        yield lines
    finally:
        logging.getLogger(name).removeFilter(note)
