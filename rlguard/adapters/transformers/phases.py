"""Tells where every transformers.Trainer is: in which step, and in which phase."""

from collections.abc import Mapping
from typing import Any

from rlguard.adapters import _phases
from rlguard.adapters.transformers import _checkpoint_files, _origin, _tools, _trainer
from rlguard.core import signals
from rlguard.core.lifecycle import following
from rlguard.core.lifecycle.position import Position
from rlguard.events import Saved
from rlguard.patch.guard import RUN, Call, HookBody, guard, instance
from rlguard.rules.phases import ENDING_AN_EPOCH, EVALUATING, GENERATING, LOADING, SAVING, SCORING, UPDATING

_CALLBACKS = "transformers.trainer_callback:CallbackHandler"
_TRAINER = "transformers.trainer:Trainer"


class _Loading:
    """It takes each step's batches on the quick path."""

    def __init__(self, position: Position, trainer: Any) -> None:
        self.position, self.trainer = position, trainer
        self._keys: list[str] | None = None

    def end(self, result: Any) -> None:
        position, batches = self.position, result[0]
        position.enter(UPDATING)
        if self._keys is None and batches:
            self._keys = _keys_of_ids(batches[0])
        if keys := self._keys:
            try:
                largest = 0
                for batch in batches:
                    tokens = 0
                    for key in keys:
                        tokens += batch[key].numel()
                    largest = max(largest, tokens)
                position.memory.tokens[UPDATING] = largest
            except (KeyError, TypeError, AttributeError, ValueError) as error:  # the batches differ in form
                signals.pass_on(error)
                position.memory.tokens.pop(UPDATING, None)


def _begins_to_load(args: tuple[Any, ...], outer: Any) -> object:
    if (loading := outer.notes.get("loading")) is None or args[0] is not loading.trainer:
        return True
    loading.position.enter(LOADING, args[0].state.global_step + 1)
    return loading.end


def _keys_of_ids(batch: Any) -> list[str]:
    """Older releases give a pair as its prompt and two answers, and the model gets the prompt with each."""
    if not isinstance(batch, Mapping):
        return []
    keys = [key for key in batch if "input_ids" in str(key) and _phases.tokens_in(batch[key])]
    if "input_ids" in keys:
        return ["input_ids"]
    is_split = {"prompt_input_ids", "chosen_input_ids"} <= set(keys)
    if is_split and "chosen_labels" in batch:  # there each side holds the prompt already
        return [key for key in keys if key != "prompt_input_ids"]
    return [*keys, "prompt_input_ids"] if is_split else keys


@guard(_trainer.TRAIN, subclasses=True, run_of=instance, **_phases.LEADS)
def train(call: Call) -> None:
    trainer = call.instance
    _phases.lead(call, call.run, _trainer.place(trainer), _names(trainer), last_step=lambda: trainer.state.global_step)
    call.notes["loading"] = _Loading(call.run.position, trainer)


@train.also(_trainer.BEGINS, inner=True)
def begins(call: Call) -> None:
    if position := _position_of_callbacks(call):
        state = call.notes["trainer"].state
        position.steps = state.max_steps or None
        position.memory.tokens.clear()  # auto_find_batch_size starts again
        if watch := following.watch_of(call.run):
            watch.beat()


@train.also(_trainer.BATCHES, inner=True, subclasses=True, fast_path=_begins_to_load)
def batches(call: Call) -> HookBody:
    """The quick path has done all, unless it has failed."""
    end = _begins_to_load((call.instance,), call.outer)
    yield RUN
    if callable(end):
        end(call.result)


@train.also(f"{_CALLBACKS}.on_epoch_end", inner=True)
def epoch_ends(call: Call) -> None:
    """Callbacks often evaluate here. After the last epoch, the best model is loaded and uploads are awaited."""
    if position := _position_of_callbacks(call):
        position.enter(ENDING_AN_EPOCH, call.notes["trainer"].state.global_step or None)


@train.also(f"{_TRAINER}.evaluate", f"{_TRAINER}.predict", f"{_TRAINER}.save_model", subclasses=True, run_of=instance)
def evaluation_or_save(call: Call) -> None:
    phase = SAVING if call.target.function_name == "save_model" else EVALUATING
    call.notes.update(run=call.run, trainer=call.instance)
    if not call.run.position.names:
        call.run.position.names = _names(call.instance)
    _phases.visit_at_any_time(call, call.run, _trainer.place(call.instance), phase)


@train.also(f"{_TRAINER}.prediction_step", reads=["inputs"], inner=True, subclasses=True, run_of=instance)
def evaluation_batch(call: Call) -> None:
    inputs: Any = call.keyword("inputs") or next(iter(call.arguments[2:]), None)
    if _phases.position_above(call):
        _phases.work(call, "", EVALUATING, sum(_phases.tokens_in(inputs[key]) or 0 for key in _keys_of_ids(inputs)))


@train.also(f"{_TRAINER}._save_checkpoint", reads=["trial"], inner=True, subclasses=True)
def checkpoint(call: Call) -> None:
    trainer, run = call.instance, call.run_of(call.instance)
    call.notes.update(run=run, trainer=trainer)
    trial, step = call.keyword("trial") or next(iter(call.arguments[2:]), None), trainer.state.global_step

    def note_path() -> None:
        saved = Saved(step, _checkpoint_files.path_of(trainer, trial), bool(trainer.args.save_total_limit))
        _phases.has_saved(call, saved, is_checked_here=trainer.args.should_save or None)

    _phases.visit(call, run.position, SAVING, note_path)


@train.also(f"{_CALLBACKS}.on_save", inner=True)
def after_a_save(call: Call) -> None:
    """Callbacks upload the checkpoint here."""
    _phases.visit(call, _position_of_callbacks(call), SAVING)


@train.also(_trainer.in_accelerate("utils.memory:should_reduce_batch_size"), reads=["exception"], inner=True)
def smaller_batch(call: Call) -> HookBody:
    yield RUN
    if call.result and (watch := following.watch_of(call.run)):
        following.explain_a_shortage(watch, call["exception"], is_retried=True)
        watch.position.memory.tokens.clear()


@guard(_trainer.TRAIN, subclasses=True, run_of=instance)
def own_loop(call: Call) -> None:
    """A loop that draws its batches in another way shows its steps only through the callbacks."""


@own_loop.also(f"{_CALLBACKS}.on_step_begin", f"{_CALLBACKS}.on_step_end", inner=True)
def own_step(call: Call) -> None:
    assert call.outer
    trainer, position = call.outer.instance, call.run.position
    if getattr(trainer, "callback_handler", None) is not call.instance:
        return
    if position.has_been_in(LOADING):
        call.has_seen_enough()
    else:
        position.enter(UPDATING, trainer.state.global_step + 1)


def _position_of_callbacks(call: Call) -> Position | None:
    position = _phases.position_above(call)
    return position if position and call.notes["trainer"].callback_handler is call.instance else None


def _names(trainer: Any) -> dict[str, str]:
    tool = _tools.of(trainer)
    batch = tool.names.get("batch_size", "per_device_train_batch_size")
    names = {LOADING: "dataloader_num_workers or dataloader_prefetch_factor"}
    names[EVALUATING] = tool.names.get("eval_batch_size", "per_device_eval_batch_size") + " or eval_accumulation_steps"
    if hasattr(trainer, "num_generations"):
        rollouts = "generation_batch_size or max_completion_length"
        return names | {GENERATING: rollouts, SCORING: rollouts, UPDATING: f"{batch} or max_completion_length"}
    has_a_limit = tool.name or _origin.is_trl(trainer)
    return names | {UPDATING: f"{batch} or {_tools.length_setting(trainer)}" if has_a_limit else batch}
