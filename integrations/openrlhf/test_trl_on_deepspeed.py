"""TRL on DeepSpeed and on shards. It is tested here, because TRL's own environments have no DeepSpeed."""

import pytest

from integrations import proof


@pytest.mark.processes
@proof.needs(proof.version("deepspeed") == (0, 17, 6), "DeepSpeed that loses gradients on ZeRO-2")
def test_accumulation_and_a_bad_step_on_zero_2():
    rank = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": proof.free_port()}
    done = proof.python(
        "-m", "integrations.trl_on_deepspeed", proof.model_folder(), "accumulation", "bad_step", variables=rank
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.processes
@proof.needs(proof.version("deepspeed") >= (0, 19), "DeepSpeed with torch_autocast, and transformers with its own TP")
@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (1, "frozen_under_zero_3 own_optimizer_under_zero_3 autocast"),
        (2, "tensor_parallel ulysses"),
        *proof.long_tail((2, "saves_on_zero_2 saves_on_zero_3"), (2, "saves_on_fsdp")),
    ],
)
def test_what_clusters_use(ranks, cases, tmp_path):
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    script = ["-m", "integrations.trl_on_a_cluster", proof.model_folder(), *cases.split()]
    variables = {"TORCHDYNAMO_DISABLE": 1, "SHARED_FOLDER": tmp_path}
    done = proof.python(*torchrun, f"--master-port={proof.free_port()}", *script, variables=variables)
    assert done.returncode == 0, done.stderr
