"""Shows whether SFTDataset and RewardDataset teach what a row says, and keep it whole."""

import copy
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _filters, _long_rows, _tables
from rlguard.adapters.openrlhf import _eval_sets, _pair_search
from rlguard.adapters.openrlhf._flags import flag
from rlguard.adapters.transformers import _templates, _vocabulary
from rlguard.core import signals
from rlguard.events import Answer, Cut, Dataset, Limit, Reason
from rlguard.patch.guard import RUN, Call, HookBody, guard, instance
from rlguard.rules.data import identical_pair
from rlguard.rules.tokens import template_mismatch

_MOST_TRIED = 250
"""OpenRLHF tokenises nothing but the prompts beforehand, so this is all added to the start."""
_READERS = ("process_data", "__getitem__", "get_loss_mask")


@guard(
    "openrlhf.datasets.sft_dataset:SFTDataset.__init__",
    "openrlhf.datasets.reward_dataset:RewardDataset.__init__",
    emits=[Dataset],
    reads=["dataset"],
    run_of=instance,
)
def answers(call: Call) -> HookBody:
    with _filters.watching("openrlhf") as filters:
        yield RUN
    dataset, table = call.instance, call["dataset"]
    size, tokenizer = len(dataset.prompts), dataset.tokenizer
    if not size or getattr(dataset, "pretrain_mode", False) or _callers.first_override(dataset, _READERS, "openrlhf"):
        return
    users_code = _callers.first_override(dataset, ("__init__", "collate_fn"), "openrlhf")

    def sample() -> list[Answer]:
        numbers = _templates.sample(size) if _tables.is_table(table) else []
        sources = zip(numbers, _filters.source_rows(filters, numbers, size), strict=True)
        with _vocabulary.left_as_found(tokenizer):
            header = _templates.users_header(tokenizer)
            return [each for row, source in sources for each in _compared(dataset, row, table, source, header)]

    def cuts() -> list[Cut]:
        # `identical-pair` goes through every row next, unless the user's code comes between. One pass serves both.
        shares_a_pass = _is_pairs(dataset) and call.wants(identical_pair.RULE) and not users_code
        with _vocabulary.left_as_found(tokenizer):
            found = _too_long(dataset, _pair_search.search_ahead(dataset) if shares_a_pass else _pair_search.Found())
        return [Cut("row", _filters.source_rows(filters, found.rows, size), _limit(dataset), found.complete)]

    seen = {"has_eos": False} if tokenizer.eos_token is None else {"answers": sample, "cuts": cuts}
    call.emit(_eval_sets.event(call, size, users_code=users_code, **seen))


def _is_pairs(dataset: Any) -> bool:
    return hasattr(dataset, "chosens")


def _texts_of(dataset: Any) -> tuple[str, ...]:
    return ("prompts", "chosens", "rejects") if _is_pairs(dataset) else ("prompts", "responses")


def _too_long(dataset: Any, known: _pair_search.Found) -> _long_rows.Search:
    roomier, limit = copy.copy(dataset), dataset.max_length
    roomier.max_length = limit + 1

    def is_too_long(row: int) -> bool:
        with signals.suppress(TypeError):  # a null is `malformed-row`
            item = roomier[row]
            if not _is_pairs(dataset):
                return bool(item[0].shape[-1] > limit and item[2][..., : limit - 1].any())
            # A pair that the cut leaves the same on both sides is `identical-pair`.
            chosen, rejected = item[0][0], item[2][0]
            return max(len(chosen), len(rejected)) > limit and not chosen[: limit - 1].equal(rejected[: limit - 1])
        return False

    sizes = known.most_tokens or _most_tokens(dataset)
    rest = _long_rows.search(sizes, limit, is_too_long, max(_MOST_TRIED - len(known.too_long), 0))
    return _long_rows.Search(sorted(known.too_long + rest.rows), rest.complete)


def _most_tokens(dataset: Any) -> Iterable[int]:
    texts = zip(*(_tables.in_chunks(getattr(dataset, name)) for name in _texts_of(dataset)), strict=True)
    return (_long_rows.most_tokens(prompt) + max(map(_long_rows.most_tokens, own)) + 2 for prompt, *own in texts)


def _limit(dataset: Any) -> Limit:
    setting = flag("data.max_len")
    left = getattr(dataset.tokenizer, "truncation_side", "") == "left"
    effect = "OpenRLHF cuts off their " + ("start" if left else "end, and puts EOS where the answer breaks off")
    return Limit(dataset.max_length, f"{setting}={dataset.max_length}", effect, f"raise {setting}")


def _compared(dataset: Any, row: int, table: Any, source: int, header: str) -> Iterator[Answer]:
    keys = ("prompt_key", "chosen_key", "rejected_key") if _is_pairs(dataset) else ("input_key", "output_key")
    columns = [getattr(dataset, key) for key in keys]
    (cells,) = _tables.rows_of(table, [source], list(dict.fromkeys(filter(None, columns))))
    texts = [getattr(dataset, name)[row] for name in _texts_of(dataset)]
    if any(column and cells.get(column) is None for column in columns) or {*map(type, texts)} != {str}:
        return  # that is `malformed-row`
    own: list[Any]
    prompt, *own = (cells[column] if column else None for column in columns)
    roomy = copy.copy(dataset)
    roomy.max_length = 2**31 - 1
    item, tokenizer = roomy[row], dataset.tokenizer
    is_multiturn, is_scored = getattr(dataset, "multiturn", False), _is_pairs(dataset) and not dataset.is_dpo
    if _is_pairs(dataset):
        sides = [item[0][0].tolist(), item[2][0].tolist()]
        masks = [[is_scored or at >= item[4] for at in range(len(ids))] for ids in sides]
    else:
        sides, masks = [item[0][0].tolist()], [[False, *item[2][0, :-1].tolist()]]
    if is_multiturn and item[0].shape[-1] > dataset.max_length:
        return  # its turns were measured within the limit
    chats = [_chat(prompt, answer) if dataset.apply_chat_template else None for answer in own]

    def reason() -> Reason:
        if not dataset.apply_chat_template:
            return template_mismatch.MERGED
        if _is_pairs(dataset) and prompt is None and own[0][:-1] != own[1][:-1]:
            return template_mismatch.OTHER_PROMPT
        return _templates.why_answers_start_late(tokenizer, template_mismatch.REWRITTEN)

    def why_others(answer: Any) -> Reason:
        has_other_roles = any(each.get("role") != "assistant" for each in _templates.messages_in(answer))
        return template_mismatch.IN_THE_ANSWER if prompt is not None and has_other_roles else reason()

    for answer, chat, ids, mask in zip(own, chats, sides, masks, strict=True):
        said = _templates.answers_in(chat or answer)
        whole = dataset.apply_chat_template(chat, tokenize=False) if chat else answer or ""
        # What the tokenizer itself changes, such as the letter case, is not expected either.
        yield Answer(
            source,
            said if is_multiturn else said[-1:],
            _vocabulary.decode(tokenizer, _vocabulary.encode(tokenizer, whole)),
            _templates.taught_text(tokenizer, ids, mask),
            reason,
            seen=_vocabulary.decode(tokenizer, ids),
            chat=_templates.messages_in(chat),
            teaches_all_roles=is_scored,
            why_others=functools.partial(why_others, answer),
            users_header=header,
        )


def _chat(prompt: Any, answer: Any) -> list[Any]:
    if isinstance(prompt, str) and isinstance(answer, str):
        return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    return [*(prompt or ()), *([answer] if isinstance(answer, dict) else answer or ())]
