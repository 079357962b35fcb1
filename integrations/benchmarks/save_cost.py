"""Times the check of a checkpoint against the Trainer's save of it, and reads how much memory the check takes."""

import argparse
import multiprocessing
import os
import tempfile

import psutil
import torch
import transformers

from integrations.benchmarks.ratios import seconds, show
from rlguard.adapters.transformers import _checkpoint_files, _saved_model


def trained(folder, layers):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "vocab_size": 2500}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes))
    settings = transformers.TrainingArguments(folder, max_steps=1, report_to=[], disable_tqdm=True, use_cpu=True)
    rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}]
    trainer = transformers.Trainer(model, settings, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return trainer


def check(trainer, path):
    assert not _checkpoint_files.torn_states(path, None, True)[0]
    assert not _saved_model.inspect(path, trainer.model)["missing"]


def growth(trainer, path, answer):
    """A forked child starts with no peak of its own."""
    before = psutil.Process().memory_info().rss
    check(trainer, path)
    with open("/proc/self/status") as status:
        answer.value = next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 - before


def measure(layers, rounds):
    with tempfile.TemporaryDirectory() as folder:
        trainer, path = trained(folder, layers), os.path.join(folder, "checkpoint-1")

        def save():
            trainer._save_checkpoint(trainer.model, None)

        pairs = [(seconds(save), seconds(lambda: check(trainer, path))) for _ in range(rounds)]
        label = f"check of {trainer.model.num_parameters() / 1e6:.0f}M parameters against their save"
        show(label, pairs, 0.05)
        answer = multiprocessing.Value("d")
        (child := multiprocessing.get_context("fork").Process(target=growth, args=[trainer, path, answer])).start()
        child.join()
        print(f"{'  its peak memory':<52}{answer.value / 2**20:.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=7)
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    for layers in (4, 24):
        measure(layers, parser.parse_known_args()[0].rounds)
