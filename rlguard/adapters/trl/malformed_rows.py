"""Finds the rows that TRL cannot read: null, of the wrong type, or in ShareGPT's form."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from rlguard.adapters.datasets import _cells, _tables
from rlguard.adapters.transformers import _origin
from rlguard.adapters.trl import _splits
from rlguard.adapters.trl._generation_batch import GENERATE
from rlguard.adapters.trl._splits import TRAIN, Split
from rlguard.adapters.trl._targets import constructors, in_transformers
from rlguard.events import BadColumn, Dataset, Reason
from rlguard.patch.guard import ATTEMPT, NOT_OURS, Call, HookBody, guard, instance
from rlguard.rules.base import quoted

_ONLINE = ("GRPOTrainer", "RLOOTrainer", "OnlineDPOTrainer")
_TOKENISED = {"input_ids", "chosen_ids", "chosen_input_ids", "input_ids_chosen"}
_ANSWERS = ("prompt", "completion", "chosen", "rejected", "messages", "text")
_RENDERED = (_cells.GPT_ROLE, _cells.FROM_AND_VALUE, _cells.NO_CONTENT)


@guard(*constructors(), emits=[Dataset], reads=["args", "train_dataset", "eval_dataset"], run_of=instance)
def rows(call: Call) -> HookBody:
    yield ATTEMPT
    trainer, online = call.instance, call.target.class_name in _ONLINE
    crashed = call.error is not None
    if (crashed and not _crashed_on_data(call)) or not _origin.is_stock(trainer, "_prepare_dataset", "tokenize_row"):
        return
    for split in _splits.labelled(call["train_dataset"], call["eval_dataset"]):
        if not _tables.is_table(split.dataset) or not len(split.dataset) or (online and crashed):
            continue
        if online:  # these trainers prepare nothing beforehand
            call.emit(split.event(trainer, dropped={}))
        if _splits.is_plain_table(split.dataset) and not (online and _makes_own_prompts(call)):
            find = functools.partial(_after_crash if crashed else _without_crash, call, split)
            call.emit(split.event(trainer, bad_columns=find))
    if crashed and _tables.is_stream(call["train_dataset"]):
        _announce_streamed_row(call)


@guard(in_transformers("trainer:Trainer.train"), emits=[Dataset], run_of=instance)
def streams(call: Call) -> HookBody:
    if not _origin.is_trl(call.instance):
        yield NOT_OURS
    yield ATTEMPT
    if call.error is not None and _tables.is_stream(call.instance.train_dataset):
        _announce_streamed_row(call)


def _crashed_on_data(call: Call) -> bool:
    homes = [frame.f_globals.get("__name__", "") for frame in call.crashed_frames()]
    reading = any(home.startswith(("datasets.", "trl.data_utils")) for home in homes)
    return reading or (isinstance(call.error, (KeyError, TypeError)) and call.crashed_in_own_code())


def _makes_own_prompts(call: Call) -> bool:
    trainer = call.instance
    own_loop = any(getattr(trainer, name, None) for name in ("rollout_func", "environment_factories", "environments"))
    return own_loop or not _origin.is_stock(trainer, GENERATE, "_generate", *_origin.LOSS, *_origin.LOADER)


def _columns(call: Call, present: list[str]) -> list[str]:
    """Return the columns that the trainer reads, whether or not they are there."""
    name, args = call.target.class_name, call["args"]
    prompt = ["prompt"] if "prompt" in present else []
    if name in _ONLINE:
        return ["prompt"]
    if _TOKENISED.intersection(present):
        return []
    if name != "SFTTrainer":
        return (
            [*prompt, "completion", "label"]
            if name == "KTOTrainer" and "chosen" not in present
            else [*prompt, "chosen", "rejected"]
        )
    if call["formatting_func"] or (getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset"):
        return []
    chats: list[str] = [column for column in ("messages", "conversations") if column in present]
    return ["prompt", "completion"] if prompt else chats[:1] or [getattr(args, "dataset_text_field", "text")]


def _after_crash(call: Call, split: Split) -> list[BadColumn]:
    table = split.dataset
    columns, every_row = _columns(call, table.column_names), range(len(table))
    for column in columns:
        if column not in table.column_names:
            setting = "dataset_text_field" if column == getattr(call["args"], "dataset_text_field", None) else ""
            return _cells.missing(column, table.column_names, setting) if isinstance(call.error, KeyError) else []
        if bad := _cells.in_column(column, (_problem(cell, column) for cell in _tables.cells(table, column))):
            return bad
    firsts = {column: next(_tables.cells(table, column)) for column in columns if column != "label"}
    texts = [column for column, cell in firsts.items() if isinstance(cell, str)]
    if texts and (chats := [column for column in firsts if column not in texts]):
        problem = f"is text, while {quoted(chats[:1])} holds messages"
        return [BadColumn(texts[0], Reason(problem, "make both text, or both lists of messages"), every_row)]
    return [BadColumn("messages", _cells.NOT_MESSAGES, every_row)] if columns == ["messages"] and texts else []


def _without_crash(call: Call, split: Split) -> Iterator[BadColumn]:
    """An online trainer reads a row only when it comes to it. The others have rendered every row somehow."""
    trainer, table, online = call.instance, split.dataset, call.target.class_name in _ONLINE
    template = str(getattr(trainer.processing_class, "chat_template", None) or "")
    for column in [column for column in _columns(call, table.column_names) if column in table.column_names]:
        problem = functools.partial(_problem, column=column, template=template)
        if not (problem(next(_tables.cells(table, column))) or _has_nulls(table.data.column(column))):
            continue
        # An offline trainer that has got past a null does not read that column.
        problems = [
            each if online or each in _RENDERED else None for each in map(problem, _tables.cells(table, column))
        ]
        crashes = online and _cells.NULL in problems and trainer.args.max_steps < 0
        fatal = split.label == TRAIN and (crashes or _origin.rows_in(trainer.train_dataset) == 0)
        yield from _cells.in_column(column, problems, fatal)


def _has_nulls(column: Any) -> bool:
    """Arrow knows that without reading a row."""
    import pyarrow as pa

    for chunk in column.chunks:
        messages = chunk.flatten() if pa.types.is_list(chunk.type) or pa.types.is_large_list(chunk.type) else None
        fields = messages.type if messages is not None and pa.types.is_struct(messages.type) else ()
        keys = [field.name for field in fields if field.name in ("role", "content")]
        if chunk.null_count or any(messages.field(key).null_count for key in keys):  # type: ignore[union-attr]
            return True
    return False


def _problem(cell: Any, column: str, template: str | None = None) -> Reason | None:
    """With a chat template, this also finds what that renders without an error."""
    if cell is None:
        return _cells.NULL
    kind = f"has the type {type(cell).__name__}"
    if column == "label":
        return None if isinstance(cell, (bool, int, float)) else _cells.to_mend(f"{kind}, not bool")
    if _cells.is_sharegpt_message(cell):
        return _cells.SHAREGPT_PAIR
    if not isinstance(cell, list):
        return None if isinstance(cell, str) else _cells.to_mend(f"{kind}, and is neither text nor messages")
    if column == "conversations":  # SFT renames these keys, and leaves the roles
        cell = [_renamed(each) if isinstance(each, Mapping) else each for each in cell]
    problem = _cells.chat_problem(cell)
    if template is None:
        return problem
    if problem == _cells.FROM_AND_VALUE and "from" in template:
        return None
    roles = () if problem else {message["role"] for message in cell}
    unknown = "gpt" in roles and "'gpt'" not in template and '"gpt"' not in template
    has_other_text = problem == _cells.NO_CONTENT and all(_has_text(message) for message in cell)
    return _cells.GPT_ROLE if unknown else None if has_other_text else problem


def _renamed(message: Mapping[str, Any]) -> dict[str, Any]:
    return {{"from": "role", "value": "content"}.get(key, key): value for key, value in message.items()}


def _has_text(message: Mapping[str, Any]) -> bool:
    """A template may read other keys, such as 'thinking'."""
    return any(value is not None for key, value in message.items() if key != "role")


def _announce_streamed_row(call: Call) -> None:
    """The row is still the first argument of TRL's function that failed on it."""
    frames = [frame for frame in call.crashed_frames() if frame.f_globals.get("__name__", "").startswith("trl.")]
    if frames and frames[-1].f_code.co_name == "_func":  # it calls the user's formatting_func
        return
    firsts = (frame.f_locals.get(name) for frame in reversed(frames) for name in frame.f_code.co_varnames[:1])
    row = next((each for each in firsts if isinstance(each, Mapping) and not set(_ANSWERS).isdisjoint(each)), {})
    read = [column for column in _ANSWERS if column in row]
    read = read[:-1] if len(read) > 1 and read[-1] == "text" else read
    if bad := [BadColumn(column, problem) for column in read if (problem := _problem(row[column], column))]:
        call.emit(Dataset(bad_columns=bad))
