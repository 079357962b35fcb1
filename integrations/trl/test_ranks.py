"""Two ranks under torchrun, on gloo."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from integrations import proof, team

pytestmark = pytest.mark.processes


def launch(folder, activation):
    command = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={proof.free_port()}", "-m", "integrations.trl.two_ranks", folder, activation]
    variables = (
        {"RLGUARD": 1, "RLGUARD_LOG_DIR": folder / "logs", "RLGUARD_EVIDENCE": 1} if activation == "variable" else {}
    )
    done = proof.python(*command, variables=variables, bugs=activation == "install")
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(folder / f"{rank}.pt") for rank in (0, 1))
    assert proof.bits([run["weights"] for run in first["runs"]]) == proof.bits([r["weights"] for r in second["runs"]])
    assert all(run["moved"] and run["weights"].isfinite().all() for run in first["runs"])
    assert first["lengths"] == second["lengths"] == [((3, 3, 3, 3), (0, 0, 1, 1))]
    return done.stderr, [[run["rows"] for run in saved["runs"]] for saved in (first, second)]


def test_both_ranks_make_the_same_repairs_and_one_says_so(tmp_path):
    printed, rows = launch(tmp_path, "variable")
    assert rows == [[8, 4, 8]] * 2
    assert printed.count("rlguard[non-finite-reward]") == printed.count("rlguard[identical-pair]") == 1
    assert "step 1; rank 1; batch row 4; dataset row" in printed
    report = json.loads(proof.python("-m", "rlguard", "report", tmp_path / "logs", "--json").stdout)
    assert [(rule["rule"], rule["rows"], rule["ranks"]) for rule in report["rules"]] == [
        ("non-finite-reward", 0, [0, 1]),
        ("identical-pair", 1, [0, 1]),
        ("non-finite-step", 0, [0, 1]),
        ("acme/rank-1", 0, [1]),
    ]
    assert printed.count("action: skipped the step") == 3  # once for each of three trainers
    assert printed.count("rlguard[acme/rank-1]") == 1
    metrics = torch.load(tmp_path / "0.pt")["metrics"]
    assert metrics.pop("rlguard/acme/rank-1") in (2, 3)  # rank 0 does not wait for the last
    assert metrics == {"rlguard/non-finite-step": 1}
    (row,) = [row for row in team.evidence(tmp_path / "logs", "non-finite-reward") if row["step"] == 1]
    assert row["rank"] == 1 and row["text"] and len(team.evidence(tmp_path / "logs", "identical-pair")) == 1
    for rank in (0, 1):
        streak, ruin = torch.load(tmp_path / f"{rank}.pt")["stops"]
        assert "5 steps in a row" in streak and "a save is due" in ruin
    assert not list(tmp_path.glob("checkpoint-*"))
    assert "weights finite; 1 of 7 steps skipped; weights moved (SFTTrainer)" in report["verified"]


@pytest.mark.long_tail
def test_no_rank_drops_a_pair_if_the_guard_fails_on_one(tmp_path):
    printed, rows = launch(tmp_path, "install")
    assert rows == [[8, 4, 9]] * 2
    assert "so no rank drops any" in printed


def outcomes(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.long_tail
def test_a_restart_on_two_nodes(tmp_path):
    port = proof.free_port()

    def node(is_host):
        options = [
            "--nnodes=2",
            "--nproc-per-node=1",
            "--max-restarts=1",
            "--local-addr=127.0.0.1",
            "--rdzv-backend=c10d",
        ]
        options += [f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf=is_host={is_host}"]
        return proof.python(
            "-m", "torch.distributed.run", *options, "-m", "integrations.trl.restarted", tmp_path, "restart"
        )

    with ThreadPoolExecutor() as pool:
        nodes = list(pool.map(node, (1, 0)))
    assert [done.returncode for done in nodes] == [0, 0], [done.stderr for done in nodes]
    assert outcomes(tmp_path) == [{"rows": 16, "steps": 4, "restarts": count} for count in "01"]
    report = json.loads(proof.python("-m", "rlguard", "report", tmp_path / "logs", "--json").stdout)
    assert "weights finite; 0 of 4 steps skipped; weights moved (DPOTrainer)" in report["verified"]


@pytest.mark.long_tail
def test_only_one_rank_is_guarded(tmp_path):
    command = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={proof.free_port()}", "-m", "integrations.trl.restarted", tmp_path, "half guarded"]
    done = proof.python(*command)
    assert [(each["rows"], each["steps"]) for each in outcomes(tmp_path)] == [(32, 8)] * 2, done.stderr
    assert done.stderr.count("rlguard is not switched on in rank 1") == done.stderr.count("rlguard: ") == 1
    assert "not guarded: rank 1" in proof.python("-m", "rlguard", "report", tmp_path / "logs").stdout
