"""Notes the parts of each run of SkyRL's, and gives its Setup and the Tokens of its first rollouts."""

from collections.abc import Sized
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.skyrl import _prompts
from rlguard.adapters.skyrl._layout import PACKAGES, both
from rlguard.adapters.torch import _first_batches
from rlguard.adapters.torch._first_batches import MOST_ROWS, FirstBatches
from rlguard.adapters.transformers import _vocabulary
from rlguard.events import Setup, Tokens, TrainingSet
from rlguard.patch.guard import Call, Target, guard, instance


@guard(*both("generators.utils:prepare_generator_input"), run_of=_callers.nearest_self)
def training_begins(call: Call) -> None:
    """Every RL trainer calls this for each batch, also a copy of one."""
    trainer = _callers.nearest_self(call)
    if not hasattr(type(trainer), "compute_advantages_and_returns"):
        return
    call.begins(trainer, "datasets", "batches", "generation", "rewards", "steps")
    if not _callers.derives_from(trainer, *PACKAGES):
        reason = "it does not derive from SkyRL's RayPPOTrainer, so no reward is checked"
        call.run.coverage.cannot_watch(type(trainer), reason, "rewards")


@guard(Target("skyrl.train.sft_trainer:SFTTrainer.train", "0.2"), run_of=instance)
def supervised_trainer(call: Call) -> None:
    reason = "rlguard has no guards for SkyRL's supervised training"
    call.run.coverage.cannot_watch(type(call.instance), reason, "datasets", "batches")


@guard(
    *both("trainer:RayPPOTrainer.convert_to_training_input"),
    emits=[Setup, Tokens],
    reads=["generator_output", "uids"],
    run_of=instance,
)
def first_batches(call: Call) -> None:
    trainer, output, memory = call.instance, call["generator_output"], call.memory(call.instance)
    if not memory:
        call.emit(_setup(call, trainer))
    if (first := FirstBatches.kept_in(memory)).done:
        return
    rows = _first_batches.joined(output["prompt_token_ids"], output["response_ids"], output["loss_masks"])
    call.emit(
        Tokens(
            **rows,
            **_vocabulary.fields(trainer.tokenizer),
            teaches="rollouts",
            step=trainer.global_step,
            last=first.count(len(rows["ids"])),
            source_rows=lambda: _prompts.source_rows(trainer.train_dataset, call["uids"][:MOST_ROWS]),
        )
    )


@guard(*both("trainer:RayPPOTrainer.__init__"), emits=[TrainingSet], reads=["train_dataset"], run_of=instance)
def training_set(call: Call) -> None:
    """Give the rows before the models are built, so that `max_loss` stops the run early."""
    if isinstance(dataset := call["train_dataset"], Sized):
        call.emit(TrainingSet(rows=call.run_of(dataset).census.count(len(dataset))))


def _setup(call: Call, trainer: Any) -> Setup:
    settings, samples = trainer.cfg.trainer, trainer.cfg.generator.n_samples_per_prompt
    size = len(trainer.train_dataset) if isinstance(trainer.train_dataset, Sized) else None
    updates = settings.train_batch_size // settings.policy_mini_batch_size * settings.update_epochs_per_batch
    return Setup(
        tokenizer=trainer.tokenizer,
        optimizer=lambda: {name: getattr(settings.policy.optimizer_config, name) for name in ("lr", "weight_decay")},
        dataset_size=size,
        rows=call.run_of(trainer.train_dataset).census.count(size),
        steps=(trainer.total_training_steps or 0) * updates or None,
        samples_per_row=samples,
        batch_size=settings.policy_mini_batch_size * samples,
        micro_batch_size=settings.micro_train_batch_size_per_gpu,
    )
