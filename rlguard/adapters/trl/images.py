"""Gives the Images of TRL's vision collators and of its rollouts, and the Answers of the first rows with images."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.torch._first_batches import IGNORED, FirstBatches, unpadded
from rlguard.adapters.transformers import _origin, _scores, _templates, _vision, _vocabulary
from rlguard.adapters.trl import _answers, _splits
from rlguard.adapters.trl._generation_batch import GENERATE
from rlguard.adapters.trl._targets import group_trainers, in_transformers
from rlguard.core import signals
from rlguard.events import Dataset, Images
from rlguard.patch.guard import ATTEMPT, NOT_OURS, RUN, Call, HookBody, Target, frame_of, guard, instance
from rlguard.rules.tokens import chats

ROWS = frame_of(
    Target("torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch", framework="trl"),
    local_names=["possibly_batched_index"],
    emits=[Images],
)
_ONE_COLUMN = "put one image into the column 'image', or use a later TRL, which reads 'images'"
_CUT = {"max_length": "max_length", "no_limit": "set max_length=None"}


@guard(
    Target("trl.trainer.sft_trainer:DataCollatorForVisionLanguageModeling.torch_call", "0.22"),
    Target("trl.trainer.dpo_trainer:DataCollatorForVisionPreference.torch_call", "1.0"),
    Target("trl.trainer.kto_trainer:DataCollatorForVisionUnpairedPreference.torch_call", "1.10"),
    emits=[Images, Dataset],
    reads=["examples"],
    run_of=instance,
)
def collator(call: Call) -> HookBody:
    if not (placeholder := _vision.placeholder(call.instance.processor)):
        return
    examples, limit = call["examples"], call.instance.max_length
    written = [_placeholders_in(example, placeholder[1]) for example in examples]  # older releases change the rows
    yield ATTEMPT
    batch = call.result if call.error is None else {}
    fields = {
        "placeholder": placeholder,
        "source_rows": lambda: _rows_being_fetched(call, len(examples)),
        # A model that attends to its images from the side does not count placeholders.
        "is_fatal": "cross_attention_mask" not in batch and any(map(_images_in, examples)),
        "users_code": "" if call.error or _callers.has_last_word(call) else "collator",
    }
    call.emit(Images(**fields, unit="image", placeholders=written, needed=list(map(_images_in, examples))))
    if limit and (counts := _counts(call, placeholder[0])):
        call.emit(Images(**fields, placeholders=counts[0], needed=counts[1], limit=limit, names=_CUT))
    if "labels" in batch and not (first := FirstBatches.kept_in(call.memory(call.instance))).done:
        first.count(len(examples))
        _announce_answers(call, examples, batch)


@collator.also(Target("trl.trainer.utils:flush_left"), inner=True)
def before_the_cut(call: Call) -> None:
    if call.outer:
        call.outer.notes.setdefault("whole", call.arguments[1])


def _counts(call: Call, number: int) -> tuple[list[int], list[int]] | None:
    """Return each row's placeholders after the cut and before it. Both sides of a pair have those of its prompt."""
    collator, examples = call.instance, call["examples"]
    if call.error is None:
        if (whole := call.notes.get("whole")) is None or whole.shape[1] <= collator.max_length:
            return None
        kept = call.result["input_ids"]
        before, after = ((ids[: len(examples)] == number).sum(dim=1).tolist() for ids in (whole, kept))
        return after, before
    # The processor refuses to cut them, and does not say in which row.
    roomy = copy.copy(collator)
    roomy.max_length = None
    with signals.suppress(Exception):
        rows = [call.function(roomy, [copy.deepcopy(example)])["input_ids"][0].tolist() for example in examples]
        return [row[: collator.max_length].count(number) for row in rows], [row.count(number) for row in rows]
    return None


def _images_in(example: Any) -> int:
    return len(example.get("images") or ()) or int(example.get("image") is not None)


def _placeholders_in(example: Any, token: str) -> int:
    """TRL writes one for each image into a user's plain text. Rendered text has its own, in the processor's form."""
    messages = _templates.messages_in(example.get("messages"), example.get("prompt"))
    parts = [part for each in messages if isinstance(each.get("content"), list) for part in each["content"]]
    if not messages or any(part.get("image") is not None for part in parts):
        return _images_in(example)
    is_plain = any(each.get("role") == "user" and isinstance(each.get("content"), str) for each in messages)
    own = sum(part.get("type") == "image" for part in parts) + sum(
        chats.text_of(each).count(token) for each in messages
    )
    return int(own + is_plain * _images_in(example))


def _rows_being_fetched(call: Call, size: int) -> list[int | None]:
    fetches = (frame.f_locals for frame in call.callers() if frame.f_code.co_name == "fetch")
    numbers = next(fetches, {}).get("possibly_batched_index")
    return list(map(int, numbers)) if isinstance(numbers, list) and len(numbers) == size else [None] * size


def _announce_answers(call: Call, examples: Sequence[Any], batch: Any) -> None:
    collator, rows = call.instance, {}
    ids, labels = (unpadded(batch[name], batch["attention_mask"]) for name in ("input_ids", "labels"))
    mask = "assistant_masks" if getattr(collator, "assistant_only_loss", False) else "completion_mask"
    numbers = _rows_being_fetched(call, len(examples))
    for number, example, own_ids, own_labels in zip(numbers, examples, ids, labels, strict=False):
        if number is not None and len(own_ids) != collator.max_length:
            masks = {mask: [each != IGNORED for each in own_labels]} if IGNORED in own_labels else {}
            rows[number] = {**example, "tools": None, "input_ids": own_ids, **masks}
    tokenizer = _vocabulary.tokenizer_in(collator.processor)
    answers = list(_answers.compared(tokenizer, None, rows))
    call.emit(Dataset(label=_splits.WITH_IMAGES, answers=answers))


@guard(in_transformers("trainer:Trainer.train"), run_of=instance)
def training(call: Call) -> HookBody:
    call.notes["placeholder"] = _vision.placeholder(getattr(call.instance, "processing_class", None))
    yield RUN if call.notes["placeholder"] and _origin.is_trl(call.instance) else NOT_OURS


@training.also(*group_trainers(GENERATE), emits=[Images], local_names=["completion_ids"], inner=True)
def rollouts(call: Call) -> HookBody:
    """A reference model, or the policy's old log-probs, may already have met the placeholder within this call."""
    assert call.outer
    trainer, inputs, placeholder = call.instance, call.arguments[1], call.outer.notes["placeholder"]
    prompts = [_as_it_is(row.get("prompt")) for row in inputs]
    yield ATTEMPT
    known = call.result if call.error is None else call.crash_locals()
    ids: Any = known.get("completion_ids")
    if not hasattr(ids, "shape") or len(ids) != len(inputs):
        return
    is_own = 1 if known.get("tool_mask") is None else known["tool_mask"]  # a tool may return an image
    sampled = ((ids == placeholder[0]) * is_own).sum(dim=1).tolist()
    # Up to 0.23, TRL reads only the column "image", and leaves out any other without a word.
    is_seen = call.error is not None or "pixel_values" in known
    how = "logit_bias': {{}: -100}" if getattr(trainer, "use_vllm", False) else "suppress_tokens': [{}]"
    event = Images(
        placeholder=placeholder,
        sampled=sampled,
        unit="image",
        needed=list(map(_images_in, inputs)),
        placeholders=[_images_in(row) * is_seen for row in inputs],
        step=trainer.state.global_step + 1,
        source_rows=lambda: _scores.source_rows(trainer.train_dataset, prompts, {}),
        is_fatal=lambda: (
            is_seen
            and any(map(_images_in, itertools.compress(inputs, sampled)))
            and _vision.counts_placeholders(trainer.model)
        ),
        names={"suppress": f"set generation_kwargs={{'{how}}}", "place": _ONE_COLUMN},
    )
    call.emit(event)


def _as_it_is(prompt: Any) -> Any:
    """Older releases write the placeholders into the row's own messages."""
    return list(map(copy.copy, prompt)) if isinstance(prompt, list) else prompt
