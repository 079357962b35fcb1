"""Gives the Leak of a Trainer's first packed batch. That takes further forward passes, so it is for `rlguard check`."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlguard.adapters.transformers import _batches, _embeddings, _tools, _trainer, _vocabulary
from rlguard.core import settings
from rlguard.events import Leak
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, guard, instance


class _FirstPass:
    """It keeps the arguments with which the trainer has called the model, as a cache or a mask among them decides."""

    def __init__(self, trainer: Any) -> None:
        self.arguments: dict[str, Any] | None = None
        self._model = trainer.model_wrapped
        self._handle = self._model.register_forward_pre_hook(self._note, with_kwargs=True)

    def _note(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._handle.remove()
        self.arguments = kwargs | {"input_ids": args[0]} if len(args) == 1 else dict(kwargs)

    def last_states(self, ids: Any) -> Any:
        """Run the model again on these ids. It stays in training, as evaluation may take another path."""
        import torch

        states = []
        body = _embeddings.innermost(self._model).base_model
        with (
            body.register_forward_hook(lambda _, __, output: states.append(output[0])),
            torch.no_grad(),
            torch.random.fork_rng([ids.device] if ids.is_cuda else []),  # both passes get the same dropout
        ):
            self._model(**(self.arguments or {}) | {"input_ids": ids})
        return states[0].float() if states else None


@guard(_trainer.TRAIN, run_of=instance)
def training(call: Call) -> HookBody:
    yield RUN if settings.REHEARSAL_FOLDER else NOT_OURS


@training.also(_trainer.BEGINS, inner=True)
def begins(call: Call) -> None:
    assert call.outer
    if (trainer := call.outer.instance).callback_handler is call.instance:
        call.outer.notes["first pass"] = _FirstPass(trainer)


@training.also("transformers.data.data_collator:DataCollatorMixin.__call__", reads=["features"], inner=True)
def rows_are_collated(call: Call) -> None:
    """A collator may join them without position ids, and then only it has seen where the first one ends."""
    first = call["features"][0]
    if call.outer and isinstance(first, Mapping) and isinstance(ids := first.get("input_ids"), list):
        call.outer.notes.setdefault("first rows", []).append(ids[: (first.get("seq_lengths") or [None])[0]])


@training.also(_trainer.in_accelerate("accelerator:Accelerator.backward"), emits=[Leak], inner=True)
def before_the_first_backward_pass(call: Call) -> None:
    assert call.outer
    trainer, first = call.outer.instance, call.outer.notes.pop("first pass", None)
    arguments = first and first.arguments
    if not arguments or arguments.get("input_ids") is None or (model := _embeddings.innermost(trainer.model)) is None:
        return
    ids, positions = arguments["input_ids"], _batches.positions_in(arguments)
    joins_rows = getattr(trainer, "padding_free", False) is True
    if positions is None and not joins_rows:
        return
    border = _border_after(call.outer.notes.get("first rows", ()), ids) if positions is None else _border(positions)
    changed = _with_another_row_before(trainer, ids, *border) if border else ids
    # Every rank makes both passes, because a sharded model needs them all.
    before, after = first.last_states(ids), first.last_states(changed)
    if border and before is not None and before.shape[:2] == ids.shape and not changed.equal(ids):
        config, tool = model.config.get_text_config(), _tools.of(trainer)
        settings_on = [name for name in ("packing", "padding_free") if getattr(trainer.args, name, False)]
        event = Leak(
            change=float((after[border] - before[border]).norm() / before[border].norm()),
            has_experts=any("expert" in name and value for name, value in config.to_dict().items()),
            attention=str(config._attn_implementation or ""),
            names={"packing": " and ".join(settings_on)} if settings_on and not tool.prepares_rows else {},
        )
        call.emit(event)
    elif border or joins_rows:
        reason = "its first batch cannot show whether packed rows see each other"
        call.run.coverage.cannot_watch(type(trainer), reason, "batches", is_usual=True)


def _border(positions: Any) -> tuple[int, int] | None:
    """Return the place of the first token of a row that follows another. Padding has the position 0 throughout."""
    starts = ((positions[:, 1:-1] == 0) & (positions[:, 2:] == 1)).nonzero().tolist()
    return next(((row, at + 1) for row, at in starts if positions[row, at] > 0), None)


def _border_after(first_rows: Sequence[list[int]], ids: Any) -> tuple[int, int] | None:
    joined = ids[0].tolist()
    return next(((0, len(row)) for row in first_rows if joined[: len(row)] == row and joined[len(row) + 1 :]), None)


def _with_another_row_before(trainer: Any, ids: Any, row: int, start: int) -> Any:
    """Special tokens stay, as images and masks may go by them."""
    tokenizer = _vocabulary.tokenizer_in(_trainer.processor_of(trainer))
    special = _vocabulary.special_tokens(tokenizer) if tokenizer else {}
    ordinary = [each for each in ids.unique().tolist() if each not in special]
    following = dict(zip(ordinary, [*ordinary[1:], *ordinary[:1]], strict=True))
    changed = ids.clone()
    changed[row, :start] = ids.new_tensor([following.get(each, each) for each in ids[row, :start].tolist()])
    return changed
