"""Runs the command, and reads what it left."""

import json
import tempfile
from pathlib import Path

from integrations import checking, jobs, proof, ray_sandbox
from integrations.verl import rig, vision

PROMPTS_PER_STEP = 4
_HERE = __package__
_WORKERS = {
    "model.use_remove_padding": False,
    "+model.override_config.attn_implementation": "sdpa",
    "model.external_lib": f"{_HERE}.process_group",
    "actor.strategy": "fsdp2",
    "+actor.fsdp_config.mixed_precision": "{param_dtype:fp32}",
    "actor.optim.lr": 1e-3,
    "actor.ppo_mini_batch_size": PROMPTS_PER_STEP,
    "actor.ppo_micro_batch_size_per_gpu": 4,
    "rollout.name": "cpu",
    "rollout.n": 4,
    "rollout.tensor_model_parallel_size": 1,
    "rollout.agent.num_workers": 1,
    "rollout.log_prob_micro_batch_size_per_gpu": 4,
}
_JOB = {
    "algorithm.adv_estimator": "grpo",
    "data.shuffle": False,
    "data.train_batch_size": PROMPTS_PER_STEP,
    "data.max_prompt_length": 64,
    "data.max_response_length": 6,
    "data.dataloader_num_workers": 0,
    "reward.custom_reward_function.path": Path(__file__).with_name("reward.py"),
    "reward.num_workers": 1,
    "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    "trainer.device": "cpu",
    "trainer.n_gpus_per_node": 1,
    "trainer.total_epochs": 1,
    "trainer.logger": "[file]",
}
_IN_THE_PROMPT = {"one empty": "!", "empty everywhere": "#", "one lost": "%", "long": " over the time" * 30}
_IN_THE_PROMPT |= {"image": " <image>", "sampled image": "@ <image>"}
"""The engine reads the signs. The other words are reward.py's."""
_VARIABLES = {
    "PYTHONPATH": proof.ROOT,
    "VERL_PLATFORM": "cpu",
    "VERL_ENGINE_DEVICE": "cuda",  # verl registers its FSDP engine only for cuda and npu
    "TORCHDYNAMO_DISABLE": 1,
    "TQ_NUM_THREADS": 1,
    "RAY_DEDUP_LOGS": 0,
}


def run(
    faults, *, guarded, validation="none", rules="", settings=None, modules=(), bugs=False, timeout=900, variables=None
):
    """`faults` has a word for each step. `modules` are imported by verl in every process.

    The job's `result` is verl's metrics by step, in which NaN is None.
    """
    folder = Path(tempfile.mkdtemp(dir=proof.SCRATCH.name))
    variables = environment(folder, modules) | (jobs.guarding(folder, rules) if guarded else {}) | (variables or {})
    with ray_sandbox.opened() as sandbox:
        words = _words(folder, sandbox, faults, validation, settings)
        done = sandbox.python(*words, variables=variables, timeout=timeout, bugs=bugs)
    return jobs.Job.of(done, folder, metrics(folder))


def checked(faults, settings):
    """Under `rlguard check`. Gives the finished process, what it printed, and the job's folder."""
    folder = Path(tempfile.mkdtemp(dir=proof.SCRATCH.name))
    with ray_sandbox.opened() as sandbox:
        words = _words(folder, sandbox, faults, "none", settings)
        return *checking.command(*words, run=sandbox.python, variables=environment(folder)), folder


def _words(folder, sandbox, faults, validation, settings):
    overrides = _JOB | _under("actor_rollout_ref", _WORKERS | {"model.path": proof.model_folder()})
    overrides |= {"data.train_files": _prompts(faults), "data.val_files": _prompts([validation], first=1000)}
    overrides |= {"trainer.default_local_dir": folder / "checkpoints", "hydra.run.dir": folder / "hydra"}
    ray_options = {f"++{name}": value for name, value in sandbox.init_options(cpus=8, gpus=2).items()}
    overrides |= _under("ray_kwargs.ray_init", ray_options) | (settings or {})
    return ["-m", "verl.trainer.main_ppo", *(f"{name}={value}" for name, value in overrides.items())]


def environment(folder, modules=()):
    return _VARIABLES | {
        "VERL_USE_EXTERNAL_MODULES": ",".join(
            [f"{_HERE}.registries", f"{_HERE}.quick_polls", "integrations.unstable", "integrations.mishaps", *modules]
        ),
        "VERL_FILE_LOGGER_PATH": folder / "metrics.jsonl",
    }


def metrics(folder):
    log = folder / "metrics.jsonl"
    return {
        line["step"]: line["data"] for line in map(json.loads, log.read_text().splitlines() if log.exists() else ())
    }


def _under(section, settings):
    """Hydra's + for a new key stays in front."""
    return {f"{'+' * name.count('+')}{section}.{name.lstrip('+')}": value for name, value in settings.items()}


def _prompts(faults, first=0):
    """A fault hits the second prompt of its step, unless its word ends in 'everywhere'."""
    rows = []
    for number in range(len(faults) * PROMPTS_PER_STEP):
        step, place = divmod(number, PROMPTS_PER_STEP)
        fault = faults[step] if place == 1 or faults[step].endswith("everywhere") else "none"
        rows.append(
            {
                "prompt": [
                    {"role": "system", "content": "Be brief."},
                    *proof.chat(f"Door {first + number}?{_IN_THE_PROMPT.get(fault, '')}"),
                ],
                "data_source": "doors",
                **({"images": [vision.image()] * fault.endswith("image")} if "image" in faults else {}),
                "reward_model": {"ground_truth": ""},
                "extra_info": {"index": first + number, "fault": fault},
            }
        )
    return rig.parquet(rows)
