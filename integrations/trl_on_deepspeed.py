"""TRL's SFT on ZeRO-2, on one CPU rank. `python -m` this with a model's folder and the names of cases.

Each case asserts its own outcome. They share a process, because the imports take longer than they do.
"""

import sys
import tempfile

import accelerate
import deepspeed  # noqa: F401
import pytest
import trl
from datasets import Dataset

from integrations import proof, unstable


def one_step(micro):
    """An action that steps on 4 rows, in micro-batches of this size, and gives the gradient norm."""

    def action():
        accelerate.state.AcceleratorState._reset_state()  # or it would keep the last trainer's DeepSpeed config
        zero = {"zero_optimization": {"stage": 2, "reduce_bucket_size": 10**5}, "gradient_accumulation_steps": "auto"}
        zero |= {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
        sizes = {"per_device_train_batch_size": micro, "gradient_accumulation_steps": 4 // micro, "max_steps": 1}
        output = tempfile.mkdtemp(dir=proof.SCRATCH.name)
        settings = trl.SFTConfig(
            output, deepspeed=zero, bf16=False, optim="adamw_torch", report_to=[], save_strategy="no", **sizes
        )
        rows = Dataset.from_list([{"text": f"Door {number} is on the left"} for number in range(4)])
        trainer = trl.SFTTrainer(sys.argv[1], settings, train_dataset=rows)
        trainer.train()
        assert all(each.isfinite().all() for each in trainer.model.parameters())
        return float(trainer.model_wrapped.get_global_grad_norm())

    return action


def accumulation():
    whole = proof.untouched(one_step(4))
    lost = proof.guarded(one_step(1))
    assert "DeepSpeed 0.17.6 does not add up the 4 micro-batches" in "".join(lost.printed), lost
    mended = proof.guarded(one_step(1), rules="lost-gradient=fix")
    assert mended.result == pytest.approx(whole, rel=1e-4) and lost.result < whole / 2, (whole, lost, mended)


def bad_step():
    run = proof.guarded(unstable.during(one_step(4), 1))
    assert not isinstance(run.result, proof.Crash), run.result
    assert run.messages == ["non-finite-step"] and "skipped the step" in "".join(run.printed), run


if __name__ == "__main__":
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it needs a compiler
    for case in sys.argv[2:]:
        globals()[case]()
