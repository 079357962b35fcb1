"""Explains crashes on a token that the model or the tokenizer lacks, in TRL's constructors and its generation."""

import re
import traceback
from collections.abc import Iterator
from typing import Any

from rlguard.adapters.transformers import _embeddings, _origin, _tools, _vocabulary
from rlguard.adapters.transformers._batches import RESIZE
from rlguard.adapters.transformers._embeddings import LateIds
from rlguard.adapters.trl._generation_batch import GENERATE
from rlguard.adapters.trl._targets import constructors, group_trainers, in_transformers
from rlguard.events import Dataset
from rlguard.patch.guard import ATTEMPT, NOT_OURS, RUN, Call, HookBody, frame_of, guard, instance
from rlguard.rules.tokens import unknown_token

_REPORTS: dict[str, Any] = {"rules": [unknown_token.RULE], "emits": [Dataset], "run_of": instance}
PROMPTS = frame_of(*group_trainers(GENERATE), local_names=["prompts"], rules=[unknown_token.RULE])
PROMPT_IDS = frame_of(
    *group_trainers("_generate_single_turn", since="1.20"), local_names=["prompt_ids"], rules=[unknown_token.RULE]
)
PROMPT_TEXTS = frame_of(
    *group_trainers(GENERATE, through="0.23.0"), local_names=["prompts_text"], rules=[unknown_token.RULE]
)


@guard(in_transformers("trainer:Trainer.train"), in_transformers("trainer:Trainer.evaluate"), **_REPORTS)
def running(call: Call) -> HookBody:
    if not _origin.is_trl(call.instance):
        yield NOT_OURS
    yield ATTEMPT
    yield from _explain(call, call.instance.processing_class, LateIds(0))


@guard(*constructors(), reads=["processing_class"], **_REPORTS)
def building(call: Call) -> HookBody:
    """The reference's log-probs may be worked out here."""
    late = call.notes["late"] = LateIds(2)
    yield ATTEMPT
    yield from _explain(call, call.crash_locals().get("processing_class"), late)


@building.also(_embeddings.loader("trl"), inner=True)
def batch_is_loaded(call: Call) -> HookBody:
    yield RUN
    if call.outer:
        call.outer.notes["late"].see(call.result)


def _explain(call: Call, processor: Any, late: LateIds) -> HookBody:
    tokenizer = _vocabulary.tokenizer_in(processor)
    if call.error is None or tokenizer is None:
        return
    if _embeddings.is_index_error(call.error):
        late.see([ids for prompts in _prompts(call, tokenizer) for ids in prompts])
        names = RESIZE | dict(_tools.of(call.instance).names)
        yield late.explain(call, vars(call.instance).get("model"), tokenizer, names)
    elif tokenizer.eos_token_id is None and _is_about_eos(call):
        call.emit(Dataset(has_eos=False))


def _prompts(call: Call, tokenizer: Any) -> Iterator[list[Any]]:
    """A trainer that generates has them as lists or as text, on their way to the GPU."""
    import torch

    for frame in call.crashed_frames():
        local = frame.f_locals if frame.f_code.co_name.startswith("_generate") else {}
        for name in ("prompt_ids", "prompts_text", "prompts"):
            rows = [_ids_of(each, tokenizer) for each in local[name]] if isinstance(local.get(name), list) else []
            padding = [[tokenizer.pad_token_id]] if len(set(map(len, rows))) > 1 else []
            yield [torch.tensor(row) for row in (*rows, *padding)]


def _ids_of(prompt: Any, tokenizer: Any) -> list[int]:
    if isinstance(prompt, list) and all(isinstance(each, int) for each in prompt):
        return prompt
    texts = [each.get("content") for each in prompt if isinstance(each, dict)] if isinstance(prompt, list) else [prompt]
    return [each for text in texts if isinstance(text, str) for each in _vocabulary.encode(tokenizer, text)]


def _is_about_eos(call: Call) -> bool:
    """TRL's line that failed names it, or the None that stood in for it was made into a tensor."""
    error, last = call.error, call.crashed_frames()[-1].f_code
    if "NoneType" in str(error) and (last.co_filename.endswith("dpo_trainer.py") or last.co_name == "_tensor_or_none"):
        return True
    # An error from a worker of `datasets` has that worker's traceback as its cause.
    lines = str(error.__cause__) if error and error.__cause__ else "".join(traceback.format_exception(error))
    return bool(
        re.match(r'[^"]*/trl/(trainer|experimental)/.*eos', lines.rpartition('File "')[2].replace("\\", "/"), re.S)
    )
