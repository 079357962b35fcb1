"""verl's own `sft_trainer` on a CPU, under torchrun."""

import shutil
import tempfile
from pathlib import Path

import pytest
from torch.utils.data import DistributedSampler

from integrations import checking, jobs, proof, team, unstable, vocabularies
from integrations.proof import chat, needs
from integrations.verl import rig
from integrations.verl.main_ppo import command
from integrations.verl.rig import VERSION
from integrations.verl.test_sft import LONG_ANSWER, LONG_PROMPT, SYSTEM

pytestmark = [pytest.mark.processes, needs(VERSION >= (0, 9), "platform registry, through which a CPU stands in")]
long_tail = pytest.mark.long_tail

HEALTHY = [(f"Door {number}?", "Left.") for number in range(8)]
MOVED = "weights finite; 0 of 4 steps skipped; weights moved (the model)"
_JOB = {
    "data.train_batch_size": 4,
    "data.max_length": 64,
    "data.num_workers": 0,
    "model.use_remove_padding": False,
    "+model.override_config.attn_implementation": "sdpa",
    "engine.strategy": "fsdp2",
    "+engine.mixed_precision": "{param_dtype:fp32}",
    "optim.lr": 1e-3,
    "trainer.device": "cpu",
    "trainer.total_epochs": 2,
    "trainer.logger": "[file]",
}


def words(folder, rows, ranks=1, checkpoints=None, **settings):
    overrides = _JOB | {name.replace("__", "."): value for name, value in settings.items()}
    overrides |= {"data.train_files": rig.parquet([{"messages": SYSTEM + chat(*row)} for row in rows])}
    overrides |= {"model.path": settings.get("model__path", proof.model_folder()), "hydra.run.dir": folder / "hydra"}
    overrides |= {"trainer.default_local_dir": checkpoints or folder / "checkpoints"}
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={proof.free_port()}", "-m", "integrations.verl.sft_command"]
    return [*torchrun, *(f"{name}={value}" for name, value in overrides.items())]


def sft(rows, *, guarded, bad_passes="", more=None, **settings):
    folder = Path(tempfile.mkdtemp(dir=proof.SCRATCH.name))
    variables = command.environment(folder) | (jobs.guarding(folder) if guarded else {}) | (more or {})
    variables |= {unstable.VARIABLE: bad_passes} if bad_passes else {}
    done = proof.python(*words(folder, rows, **settings), variables=variables)
    steps = {step: (each["train/loss"], each["train/grad_norm"]) for step, each in command.metrics(folder).items()}
    return jobs.Job.of(done, folder, steps)


@pytest.fixture(scope="module")
def unguarded(tmp_path_factory):
    """A healthy job, and the folder in which it has saved after each of its two epochs."""
    checkpoints = tmp_path_factory.mktemp("checkpoints")
    bare = sft(HEALTHY, guarded=False, checkpoints=checkpoints, trainer__save_freq="after_each_epoch")
    assert list(bare.result) == [1, 2, 3, 4], bare.output
    return bare, checkpoints


def test_a_healthy_run(unguarded):
    bare, _ = unguarded
    job = sft(HEALTHY, guarded=True)
    job.assert_healthy(
        "sft_trainer", ["MultiTurnSFTDataset.__init__", "Tracking.__init__", "TrainingWorker.train_batch"]
    )
    assert job.result == bare.result
    assert job.report["verified"] == [MOVED, "global_step_4 holds all 11 trained tensors"]


@long_tail
def test_a_run_that_resumes_at_the_end_of_an_epoch(unguarded, tmp_path):
    bare, checkpoints = unguarded
    shutil.copytree(checkpoints, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "global_step_4")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("2")
    ends_early = sft(HEALTHY, guarded=False, checkpoints=tmp_path)
    assert (ends_early.done.returncode, ends_early.result) == (0, {})
    resumed = sft(HEALTHY, guarded=True, checkpoints=tmp_path, more=team.variables())
    team.assert_fields_are_as_documented(resumed.logs, "verl", "offline")
    assert resumed.result == {step: bare.result[step] for step in (3, 4)}, resumed.output
    assert [each["action"] for each in resumed.findings("zero-steps")] == ["fix"]


@long_tail
def test_a_dataset_of_the_users_own_is_judged_by_its_batches():
    own = {"data__custom_cls__path": Path(__file__).with_name("own_sft_dataset.py"), "data__custom_cls__name": "Own"}
    job = sft([LONG_PROMPT] * 4, guarded=True, data__truncation="right", trainer__total_epochs=1, **own)
    assert job.result[1][0] is None, job.output  # a NaN loss
    (message,) = job.messages("no-loss-tokens")
    assert "4 of 4 rows in a batch" in message and "masked tokens fill data.max_length=64" in message


def test_check_on_two_ranks_with_a_template_that_ends_on_another_token(tmp_path):
    template = proof.tokenizer().chat_template.replace("<|im_end|>", "<repo_name>")
    model = vocabularies.saved_with_model(vocabularies.changed(chat_template=template))
    arguments = words(tmp_path, HEALTHY, ranks=2, model__path=model, trainer__save_freq=1)
    done, outcome = checking.command(*arguments, variables=command.environment(tmp_path))
    assert (done.returncode, outcome["rows"], outcome["steps"]) == (0, 8, 4), done.stderr
    (finding,) = outcome["findings"]
    assert "answers end with '<repo_name>'" in finding["message"] and checking.taught(outcome) == "Left.<repo_name>\n"
    assert not (tmp_path / "checkpoints").exists()
    proof.PROVED.add("stop-token")


@long_tail
def test_an_id_that_comes_late():
    order = list(DistributedSampler(range(24), num_replicas=1, rank=0))
    rows = [("Door?", "<map>" if row == order[-1] else "Left.") for row in range(24)]
    settings = {"model__path": vocabularies.saved_with_model(vocabularies.extended())}
    assert "IndexError: index out of range" in sft(rows, guarded=False, **settings).output
    job = sft(rows, guarded=True, **settings)
    job.assert_stopped_by("unknown-token", "'<map>'")
    assert max(job.result) == 5


@long_tail
def test_two_ranks_with_shards_skip_and_stop_together():
    job = sft(HEALTHY, guarded=True, ranks=2, bad_passes="1:2,4,5,6,7,8", trainer__total_epochs=5)
    skips, stop = job.findings("non-finite-step")
    assert (skips["count"], skips["ranks"], stop["ranks"]) == (2 * 5, [0, 1], [0, 1]), job.output
    job.assert_stopped_by("non-finite-step", "5 steps in a row")
    assert job.done.stderr.count("the trainer has skipped the step") == 1


@long_tail
def test_bfloat16_shards_round_the_update_away():
    job = sft(HEALTHY, guarded=True, ranks=2, engine__model_dtype="bf16", optim__lr=1e-6)
    assert job.rules == ["lost-update"] and job.done.stderr.count("rlguard[lost-update]") == 1, job.output
    proof.PROVED.add("lost-update")


@long_tail
def test_two_ranks_say_it_once():
    job = sft([*HEALTHY[2:], LONG_PROMPT, LONG_ANSWER], guarded=True, ranks=2, data__truncation="right")
    assert job.done.returncode == 0 and job.rules == ["no-loss-tokens", "cut-text"], job.output
    assert all(
        job.done.stderr.count(f"rlguard[{rule}]") == 1 and job.findings(rule)[0]["ranks"] == [0, 1]
        for rule in job.rules
    )


@long_tail
def test_fewer_rows_than_a_batch():
    assert "ZeroDivisionError" in sft(HEALTHY[:3], guarded=False).output
    sft(HEALTHY[:3], guarded=True).assert_stopped_by("zero-steps", "has 3 rows", "needs 4", "data.train_batch_size")


@long_tail
def test_a_micro_batch_that_does_not_divide():
    settings = {"data__use_dynamic_bsz": False, "data__micro_batch_size_per_gpu": 3}
    assert "must be divisible by force_group_size" in sft(HEALTHY, guarded=False, **settings).output
    sft(HEALTHY, guarded=True, **settings).assert_stopped_by("batch-stride", "data.micro_batch_size_per_gpu to 2 or 4")


def test_fsdp1_with_offloaded_weights():
    """FSDP1 is verl's default. A copy to the CPU leaves NaN here until somebody waits for it."""
    modules = command.environment(Path(), ["integrations.verl.slow_offload"])
    more = {"VERL_USE_EXTERNAL_MODULES": modules["VERL_USE_EXTERNAL_MODULES"]}
    job = sft(HEALTHY, guarded=True, more=more, ranks=2, engine__strategy="fsdp", engine__param_offload=True)
    assert job.done.returncode == 0 and "waited for an offload" in job.output, job.output
    assert (job.report["verdict"], job.report["verified"]) == (
        "clean",
        [MOVED, "global_step_4 holds all 11 trained tensors"],
    )
