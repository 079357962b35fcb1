"""TRL with what GPU clusters use, on CPU ranks. Run it under torchrun, with a model's folder and the names of cases.

It needs the newest DeepSpeed and transformers 5.15, so it runs in OpenRLHF's environment, with TRL added to the path.
Each case asserts its own outcome. DeepSpeed leaves `autocast` on for the process, so that case comes last.
"""

import copy
import functools
import itertools
import math
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

sys.path.append(os.path.join(sys.prefix, "vocabularies"))

import accelerate
import deepspeed
import torch
import transformers
import trl
from datasets import Dataset

from integrations import proof, spoiling, unstable

FOLDER, RUNS = sys.argv[1], itertools.count()
ROWS = Dataset.from_list([{"text": f"Door {number} is on the left of the understanding"} for number in range(32)])


def build(model=FOLDER, cls=trl.SFTTrainer, folder=None, **settings):
    accelerate.state.AcceleratorState._reset_state()  # or it would keep the last trainer's DeepSpeed config
    transformers.set_seed(0)
    defaults = {"bf16": False, "optim": "adamw_torch", "report_to": [], "save_strategy": "no", "loss_type": "nll"}
    defaults |= {"per_device_train_batch_size": 2, "max_steps": 3, "gradient_checkpointing": False}
    config = trl.SFTConfig(str(folder or tempfile.mkdtemp(dir=proof.SCRATCH.name)), **defaults | settings)
    words = transformers.AutoTokenizer.from_pretrained(FOLDER)
    return cls(model, config, train_dataset=ROWS, processing_class=words)


def on_zero(stage, **more):
    sizes = dict.fromkeys(
        ("gradient_accumulation_steps", "train_micro_batch_size_per_gpu", "gradient_clipping"), "auto"
    )
    return {"zero_optimization": {"stage": stage, "reduce_bucket_size": 10**5}, **sizes, **more}


def autocast():
    """The scaler starts too high, so the first steps overflow, and more of them than rlguard would skip."""

    def action(stage):
        trainer = build(deepspeed=on_zero(stage, torch_autocast={"enabled": True, "dtype": "float16"}), max_steps=16)
        trainer.train()
        assert trainer.model_wrapped.zero_optimization_stage() == stage
        zero = trainer.model_wrapped.optimizer
        parts = getattr(zero, "fp32_partitioned_groups_flat", None) or zero.single_partition_of_fp32_groups
        return zero.torch_autocast_gradscaler.get_scale(), parts

    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    with mock.patch.object(torch.amp, "GradScaler", functools.partial(torch.amp.GradScaler, init_scale=2.0**26)):
        for stage in (2, 3):
            scale, _ = proof.untouched(functools.partial(action, stage))
            skips = 26 - int(math.log2(scale))
            assert skips > 5, scale
        assert " by the loss scaler; weights moved" in proof.summary(functools.partial(action, 3))


def frozen_under_zero_3():
    def action(value):
        model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER)
        model.unused = torch.nn.Parameter(torch.tensor([0.0, 0.0, value]), requires_grad=False)
        trainer = build(model, deepspeed=on_zero(3))
        loss = trainer.train().training_loss
        assert hasattr(model.unused, "ds_tensor")
        return loss

    proof.untouched(functools.partial(action, 0.0))
    assert "weights are not finite" in str(proof.guarded(functools.partial(action, math.nan)).result.error)


def own_optimizer_under_zero_3():
    class Careful(torch.optim.AdamW):
        def step(self, closure=None):
            for parameter in (each for group in self.param_groups for each in group["params"]):
                parameter.grad.nan_to_num_(0.0)
            super().step(closure)

    class Own(trl.SFTTrainer):
        def create_optimizer(self, *_):
            self.optimizer = Careful(self.model.parameters())
            return self.optimizer

    def action():
        trainer = build(cls=Own, deepspeed=on_zero(3, zero_allow_untested_optimizer=True), max_steps=7)
        with unstable.in_passes(*range(2, 9)):
            return trainer.train().training_loss

    assert math.isfinite(proof.prove(action, "non-finite-step", "warn", "your own optimizer").result)


def tensor_parallel():
    def action():
        config = transformers.distributed.DistributedConfig(tp_size=2)
        model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER, distributed_config=config)
        trainer = build(model, use_cpu=True)
        assert max(trainer.train_dataset[0]["input_ids"]) >= model.get_input_embeddings().num_embeddings
        return trainer.train().training_loss

    with mock.patch.object(accelerate.Accelerator, "multi_device", True):  # two CPU ranks stand for two GPUs
        proof.untouched(action)


def ulysses():
    """DeepSpeed's own loader cuts the rows. Its attention needs a GPU, so each rank takes a plain loss of its piece."""
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter

    class InPieces(trl.SFTTrainer):
        def get_train_dataloader(self):
            def with_positions(rows):
                batch = self.data_collator(rows)
                return batch | {"position_ids": torch.arange(batch["input_ids"].shape[1]).repeat(len(rows), 1)}

            loader = torch.utils.data.DataLoader(self.train_dataset, collate_fn=with_positions)
            return UlyssesSPDataLoaderAdapter(loader, self.args.process_index, torch.distributed.group.WORLD, 2, "cpu")

        def compute_loss(self, model, inputs, **_):
            return torch.nn.functional.cross_entropy(model(inputs["input_ids"]).logits[0], inputs["shift_labels"][0])

    def action():
        return build(cls=InPieces, use_cpu=True, ddp_backend="gloo", pad_to_multiple_of=32).train().global_step

    def all_gather(parts, own, group):
        """Unlike NCCL, gloo wants one shape on both sides."""
        torch.distributed.all_gather([part.view(own.shape) for part in parts], own, group)

    deepspeed.comm.all_gather = all_gather
    assert action() == 3
    summary = proof.summary(action)
    assert "partly guarded: __main__.ulysses.<locals>.InPieces: its batches have only shifted labels" in summary, (
        summary
    )


def _saves_and_resumes(shard, verified, **settings):
    """The `shard` of the last checkpoint is then cut short."""
    rank, saves = int(os.environ["RANK"]), {"save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    folder = Path(os.environ["SHARED_FOLDER"], f"run-{next(RUNS)}")

    def action(resume=None, **changes):
        # accelerate shards only on accelerators, so the CPU ranks pass for such.
        accelerate.PartialState(cpu=True).distributed_type = accelerate.DistributedType.MULTI_GPU
        with mock.patch.object(accelerate.PartialState, "_reset_state"):
            trainer = build(folder=folder, **saves | copy.deepcopy(settings) | changes)
        return None if rank and resume is True else trainer.train(resume).training_loss  # the stop would end rank 1

    summary = proof.summary(action)
    assert "clean" in summary and (rank or verified in summary), summary
    proof.untouched(functools.partial(action, f"{folder}/checkpoint-1"))
    run = proof.guarded(functools.partial(action, f"{folder}/checkpoint-1", learning_rate=1e-7))
    assert run.rules == ["bad-resume"] and "goes on with 2e-05" in run.findings[0].message, run
    torch.distributed.barrier()
    if not rank:
        spoiling.cut(shard)(folder / "checkpoint-2")
    torch.distributed.barrier()
    stop = str(proof.guarded(functools.partial(action, True, max_steps=3)).result)
    assert rank or ("checkpoint-2 is torn" in stop and "checkpoint-1, as that is the newest whole one" in stop), stop


def saves_on_zero_2():
    _saves_and_resumes("global_step2/mp_rank_00*", "checkpoint-2 holds all 11 trained", deepspeed=on_zero(2))


def saves_on_zero_3():
    _saves_and_resumes("trainer_state.json", "checkpoint-2 has no torn file", deepspeed=on_zero(3))


def saves_on_fsdp():
    for kind, shard in [("SHARDED", "pytorch_model_fsdp_0/__1_0.distcp"), ("FULL", "pytorch_model_fsdp.bin")]:
        options = {"version": 2, "state_dict_type": f"{kind}_STATE_DICT", "cpu_ram_efficient_loading": False}
        _saves_and_resumes(shard, "checkpoint-2 holds all 11 trained", fsdp=True, fsdp_config=options)


if __name__ == "__main__":
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it needs a compiler
    for case in sys.argv[2:]:
        globals()[case]()
