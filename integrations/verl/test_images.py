"""Rows with images, through verl's whole commands, on a tiny Qwen3-VL."""

import functools
import tempfile

import pytest

from integrations import proof
from integrations.verl import rig, vision
from integrations.verl.main_ppo import command

pytestmark = [pytest.mark.processes, pytest.mark.long_tail, proof.needs(rig.VERSION >= (0, 9), "platform for a CPU")]
WITH_VISION = {"PYTHONPATH": vision.PATH}


@functools.cache
def model():
    folder = tempfile.mkdtemp(dir=proof.SCRATCH.name)
    done = proof.python("-m", vision.__name__, folder, variables=WITH_VISION)
    assert done.returncode == 0, done.stderr
    return folder


def test_supervised_rows():
    done = proof.python("-m", "integrations.verl.sft_with_images", model(), variables=WITH_VISION)
    assert done.returncode == 0, done.stderr[-4000:]
    proof.PROVED.add("image-mismatch")


def test_a_placeholder_that_the_policy_samples():
    settings = {"actor_rollout_ref.model.path": model(), "trainer.val_before_train": False}
    bare, job = (
        command.run(["image", "sampled image"], guarded=guarded, settings=settings, variables=WITH_VISION)
        for guarded in (False, True)
    )
    assert bare.result[1]["actor/grad_norm"] == pytest.approx(job.result[1]["actor/grad_norm"], rel=1e-4)
    # V1 drops the sample, and logs an error that names neither the row nor the cause.
    assert bare.done.returncode == job.done.returncode == 0 and "coroutine raised StopIteration" in bare.output
    (message,) = job.messages("image-mismatch")
    assert all(phrase in message for phrase in ("step 2", "dataset row 5", "logit_bias")), message
    assert sorted(job.rules) == ["failed-rollout", "image-mismatch"]
