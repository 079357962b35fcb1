"""Finds the cells that a trainer cannot read, and says what is wrong with each."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlguard.events import BadColumn, Reason
from rlguard.rules.base import quoted

_TO_ROLES = "rename the roles 'human' and 'gpt' to 'user' and 'assistant'"
TO_MESSAGES = f"rename the keys 'from' and 'value' to 'role' and 'content', and {_TO_ROLES}"


def to_mend(problem: str) -> Reason:
    return Reason(problem, "mend or remove these rows")


NULL = to_mend("is null")
NOT_MESSAGES = to_mend("is not a list of messages")
NO_CONTENT = to_mend("has a message with no 'content'")
FROM_AND_VALUE = Reason("has ShareGPT's keys 'from' and 'value'", TO_MESSAGES)
GPT_ROLE = Reason("has ShareGPT's role 'gpt', which the chat template does not name", _TO_ROLES)
SHAREGPT_PAIR = Reason(
    "is one message in ShareGPT's form, with the keys 'from' and 'value'",
    "put 'chosen' and 'rejected' each in a list, and rename the column 'conversations' to 'prompt'. "
    f"In every message, {TO_MESSAGES}",
)


def chat_problem(value: Any) -> Reason | None:
    """Return why a chat template cannot render this value, if its form shows why."""
    if value is None:
        return NULL
    if is_sharegpt_message(value):
        return SHAREGPT_PAIR
    if not isinstance(value, list) or not all(isinstance(message, Mapping) for message in value):
        return NOT_MESSAGES
    if not value:
        return to_mend("has no messages")
    if any(message.get("role") is None and message.get("from") is not None for message in value):
        return FROM_AND_VALUE
    if any(message.get("role") is None for message in value):
        return to_mend("has a message with no 'role'")
    if any(message.get("content") is None and not message.get("tool_calls") for message in value):
        return NO_CONTENT
    return None


def is_sharegpt_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "from" in value and "value" in value


def in_column(name: str, problems: Iterable[Reason | None], fatal: bool = True) -> list[BadColumn]:
    """Return the column with its bad rows, or nothing. `problems` has an entry for each row."""
    bad = {row: problem for row, problem in enumerate(problems) if problem}
    return [BadColumn(name, next(iter(bad.values())), list(bad), fatal=fatal)] if bad else []


def missing(name: str, present: Sequence[str], setting: str = "") -> list[BadColumn]:
    """Describe a column that the data lacks. `setting` chooses the column, where one does."""
    fix = f"set {setting} to one of them" if setting else f"rename one of them to {quoted([name])}"
    return [BadColumn(name, Reason(f"its columns are {quoted(present)}", fix), is_missing=True)]
