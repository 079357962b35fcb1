"""A step of a 0.5B model on a GPU: time, syncs and memory. Run it in any environment that has TRL and CUDA."""

import gc
import statistics
import sys
import warnings

import torch
import transformers

import rlguard
from integrations import proof
from integrations.benchmarks import trl_cost
from integrations.trl import rig

SHAPE = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "vocab_size": 151_936}
SHAPE |= {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}
"""That of Qwen2.5-0.5B. Random weights take as long as trained ones."""
ROWS = [{"text": "Go left" + " over the time" * 170}] * 4096
ON_GPU = {"use_cpu": False, "bf16": True, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
COUNTED_STEPS = 20


def model():
    return transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SHAPE))


class Syncs(transformers.TrainerCallback):
    """Counts what torch warns of in each micro-batch. The last of a step includes the optimizer's update."""

    def __init__(self, caught):
        self.caught, self.counts = caught, {"micro-batch": [], "optimizer step": []}

    def on_step_begin(self, *_, **__):
        self.caught.clear()

    def on_substep_end(self, *_, **__):
        self._take("micro-batch")

    def on_step_end(self, *_, **__):
        self._take("optimizer step")

    def _take(self, kind):
        self.counts[kind].append(sum("synchroniz" in str(each.message) for each in self.caught))
        self.caught.clear()


def syncs_and_memory():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        syncs = Syncs(caught)
        trainer = rig.build(
            "SFT",
            ROWS,
            model=model,
            given={"callbacks": [syncs]},
            max_steps=COUNTED_STEPS,
            learning_rate=1e-6,
            **ON_GPU,
        )
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_sync_debug_mode("warn")
        trainer.train()
        torch.cuda.set_sync_debug_mode("default")
    peak = torch.cuda.max_memory_allocated()
    trainer.accelerator.free_memory()
    return syncs.counts, peak


def free():
    gc.collect()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    bare, bare_peak = syncs_and_memory()
    free()
    guarded, peak = proof.guarded(syncs_and_memory).result
    free()
    for kind, target in (("micro-batch", 0), ("optimizer step", 1)):
        added = [ours - theirs for ours, theirs in zip(guarded[kind], bare[kind], strict=True)]
        print(f"syncs added to one {kind}: usually {statistics.median(added):g}, at most {max(added)}; target {target}")
    print(f"extra memory at the peak: {(peak - bare_peak) / 2**20:.1f} MB")
    rlguard.install()
    label = f"an SFT step, 0.5B, {torch.cuda.get_device_name()}"
    trl_cost.whole_steps("SFT", ROWS, label=label, target=1.005, steps=404, model=model, **ON_GPU)
