from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlguard.rules.base import Fault, Rule, quoted

RULE = Rule(
    "malformed-row",
    "raise",
    "datasets",
    summary="A row is null or of the wrong type",
    problem="A column that the trainer reads is missing or null, or holds messages where text is expected, "
    "or the reverse. Or its messages are in ShareGPT's form, with 'from', 'value' and 'gpt'. "
    "Or an environment makes a row's prompt too long to answer.",
    harm="The run crashes when it reaches the row, perhaps hours in, or trains on text such as 'User: None'.",
    response="Stops, and names the column and the rows. It only warns where the run may go on: TRL's chat template "
    "renders the row somehow, the run may end before it, or step-wise SkyRL does without the long prompt.",
    advice="Mend or remove the rows, correct the column name, or switch the chat template on or off to suit the data.",
    reports=("https://github.com/verl-project/verl/issues/3272",),
)

NULL = "is null"
NOT_MESSAGES = "is not a list of messages"
NO_CONTENT = "has a message with no 'content'"
FROM_AND_VALUE = "has ShareGPT's keys 'from' and 'value'"
GPT_ROLE = "has ShareGPT's role 'gpt', which the chat template does not name"
_TO_ROLES = "rename the roles 'human' and 'gpt' to 'user' and 'assistant'"
TO_MESSAGES = f"rename the keys 'from' and 'value' to 'role' and 'content', and {_TO_ROLES}"
SHAREGPT_PAIR = "is one message in ShareGPT's form, with the keys 'from' and 'value'"
_FIXES = {
    SHAREGPT_PAIR: "put 'chosen' and 'rejected' each in a list, and rename the column 'conversations' to 'prompt'. "
    f"In every message, {TO_MESSAGES}",
    FROM_AND_VALUE: TO_MESSAGES,
    GPT_ROLE: _TO_ROLES,
}


def chat_problem(value: Any) -> str | None:
    """Why a chat template cannot render this value, if its form shows why."""
    if value is None:
        return NULL
    if is_sharegpt_message(value):
        return SHAREGPT_PAIR
    if not isinstance(value, list) or not all(isinstance(message, Mapping) for message in value):
        return NOT_MESSAGES
    if not value:
        return "has no messages"
    if any(message.get("role") is None and message.get("from") is not None for message in value):
        return FROM_AND_VALUE
    if any(message.get("role") is None for message in value):
        return "has a message with no 'role'"
    if any(message.get("content") is None and not message.get("tool_calls") for message in value):
        return NO_CONTENT
    return None


def is_sharegpt_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "from" in value and "value" in value


def check_column(column: str, problems: Iterable[str | None], size: int, fix: str = "") -> Fault | None:
    """`problems` has one entry for each row."""
    bad = {row: problem for row, problem in enumerate(problems) if problem}
    return found(column, list(bad), next(iter(bad.values())), size, fix) if bad else None


def found(column: str, rows: Sequence[int], problem: str, size: int | None, fix: str = "") -> Fault:
    share = f"{len(rows)} of {size} rows" if size else "a row"
    return Fault(
        RULE,
        what=f"column {quoted([column])} is unusable in {share}",
        rows=rows,
        dataset_size=size,
        cause=f"{quoted([column])} {problem}",
        fate="lost",
        fix=fix or _FIXES.get(problem, "mend or remove these rows"),
        details={"column": column},
        variant=column,
    )


def prompt_too_long(row: int | None, where: str, tokens: int | None, setting: str, limit: int, fatal: bool) -> Fault:
    return Fault(
        RULE,
        what=f"a prompt{f' of {tokens} tokens' if tokens else ''} is too long to get any response",
        where=where,
        rows=() if row is None else [row],
        cause=f"after the environment's init() it is longer than {setting}={limit}",
        fix=f"raise {setting}, or shorten the row or what the environment adds to it",
        default="raise" if fatal else "warn",
        variant="too long",
    )


def missing_column(column: str, present: Sequence[str], setting: str) -> Fault:
    return Fault(
        RULE,
        what=f"the data has no column {quoted([column])}",
        cause=f"its columns are {quoted(present)}",
        fix=f"set {setting} to one of them",
        details={"column": column},
        variant=column,
    )
