"""One of two ranks stalls or dies for real, under `rlguard run` and torchrun."""

import sys

import pytest

from integrations import jobs, proof
from integrations.proof import long_tail

pytestmark = pytest.mark.processes
MOMENT = "in step 4 of 8, while updating"


def launch(folder, mishap, timeout=1800, **variables):
    guard = ["-m", "rlguard", "run", "--log-dir", folder / "logs", "--", sys.executable]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = [f"--master-port={proof.free_port()}", "-m", "integrations.trl.unlucky_rank", mishap, timeout]
    return jobs.Job.of(proof.python(*guard, *torchrun, *script, variables=variables, timeout=150), folder, None)


def test_it_speaks_before_the_timeout_and_names_the_rank_that_did_not_time_out(tmp_path):
    job = launch(tmp_path, "hang", timeout=24)
    (message,) = job.messages("stalled")
    assert "the others wait for rank 1; rank 1 is at mishaps.py:" in message and "timeout is 24 s" in message
    assert job.output.count("rlguard[stalled]") == 1 and job.output.index(message) < job.output.index("Timed out")
    assert (job.ending["rank"], job.ending["step"]) == (1, 4) and "the others were waiting for rank 1" in job.output


@pytest.mark.parametrize("mishap", long_tail("hang", "hold_the_gil"))
def test_raise_ends_every_rank(tmp_path, mishap):
    job = launch(tmp_path, mishap, RLGUARD_STALL_AFTER="10s", RLGUARD_RULES="stalled=raise")
    job.assert_stopped_by("stalled", "the others wait for rank 1", f" in {mishap}")
    assert job.rules == ["stalled"] and len(job.findings("stalled")) == 1


@pytest.mark.parametrize(
    ("mishap", "text"),
    long_tail(("die", f"the job was killed by SIGKILL {MOMENT}"), ("crash", f"the job crashed {MOMENT}: KeyError")),
)
def test_the_rank_that_failed_first(tmp_path, mishap, text):
    job = launch(tmp_path, mishap)
    assert job.ending["text"].startswith(text) and job.ending["rank"] == 1, job.ending
    assert job.ending["checkpoint"].endswith("checkpoint-2") and job.report["verdict"] == "unfinished"
