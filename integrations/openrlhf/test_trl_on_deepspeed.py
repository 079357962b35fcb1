"""TRL on DeepSpeed and on shards. It is tested here, because TRL's own environments have no DeepSpeed."""

import pytest

from integrations import proof, unstable


def norm(micro, **variables):
    rank = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": proof.free_port()}
    done = proof.python("-m", "integrations.trl_on_deepspeed", proof.model_folder(), micro, variables=rank | variables)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[-2] == "True"
    return float(done.stdout.split()[-1]), done.stderr


@pytest.mark.processes
@proof.needs(proof.version("deepspeed") == (0, 17, 6), "DeepSpeed that loses gradients on ZeRO-2")
def test_accumulation_on_zero_2():
    whole, quiet = norm(4, RLGUARD=1)
    lost, warning = norm(1, RLGUARD=1)
    mended, _ = norm(1, RLGUARD=1, RLGUARD_RULES="lost-gradient=fix")
    assert "rlguard" not in quiet and "DeepSpeed 0.17.6 does not add up the 4 micro-batches" in warning
    assert mended == pytest.approx(whole, rel=1e-4) and lost < whole / 2


@pytest.mark.processes
@proof.needs(proof.version("deepspeed") == (0, 17, 6), "TRL in its test environment")
def test_a_bad_step_on_zero_2():
    _, printed = norm(4, RLGUARD=1, **{unstable.VARIABLE: "0:1"})
    assert printed.count("rlguard[") == 1 and "skipped the step" in printed


@pytest.mark.processes
@proof.needs(proof.version("deepspeed") >= (0, 19), "DeepSpeed with torch_autocast, and transformers with its own TP")
@pytest.mark.parametrize(
    ("ranks", "cases"),
    [(1, "frozen_under_zero_3 own_optimizer_under_zero_3 autocast"), (2, "ulysses"), (2, "tensor_parallel")],
)
def test_what_clusters_use(ranks, cases):
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    script = ["-m", "integrations.trl_on_a_cluster", proof.model_folder(), *cases.split()]
    done = proof.python(*torchrun, f"--master-port={proof.free_port()}", *script, variables={"TORCHDYNAMO_DISABLE": 1})
    assert done.returncode == 0, done.stderr
