"""Reads the messages and the tools of a row, in the form that chat templates take."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

Chat = Sequence[Mapping[str, Any]]


def text_of(message: Mapping[str, Any]) -> str:
    """A message with images has a list of parts."""
    content = message.get("content")
    parts = (
        [each.get("text") for each in content if isinstance(each, Mapping)] if isinstance(content, list) else [content]
    )
    return "".join(each for each in parts if isinstance(each, str))


def all_that_the_assistant_writes(chat: Chat) -> Iterator[str]:
    """Its reasoning and its calls count too. They also come as JSON, as which a tool may repeat the arguments."""
    yield from _texts_in([message for message in chat if message.get("role") == "assistant"])
    for call, is_escaped in itertools.product(calls_in(chat), (False, True)):
        yield json.dumps(call, ensure_ascii=is_escaped, default=str)


def name_of(tool: Any) -> str:
    """A schema and a call have the same form."""
    name = _function(tool).get("name")
    return name if isinstance(name, str) else ""


def calls_in(chat: Chat) -> list[Mapping[str, Any]]:
    listed = (calls for message in chat if isinstance(calls := message.get("tool_calls"), list))
    return [_function(call) for calls in listed for call in calls]


def tools_by_argument(chats: Iterable[Chat]) -> dict[str, set[str]]:
    """Return, for each argument, the tools whose calls give it a value."""
    owners = defaultdict(set)
    for call in (call for chat in chats for call in calls_in(chat)):
        for key, value in _mapping(call.get("arguments")).items():
            if value is not None:
                owners[key].add(name_of(call))
    return dict(owners)


def foreign_nulls(chat: Chat, tools: Sequence[Any], owners: Mapping[str, set[str]]) -> set[str]:
    """Return the keys that are null in a call or a schema, and that its tool does not have."""
    schemas = {name_of(tool): _mapping(_mapping(_function(tool).get("parameters")).get("properties")) for tool in tools}
    found = {key for properties in schemas.values() for key, schema in properties.items() if schema is None}
    for call in calls_in(chat):
        name, nulls = name_of(call), [key for key, value in _mapping(call.get("arguments")).items() if value is None]
        if name in schemas:
            found.update(key for key in nulls if schemas[name].get(key) is None)
        else:
            found.update(key for key in nulls if key in owners and name not in owners[key])
    return found


def _function(tool: Any) -> Mapping[str, Any]:
    return _mapping(_mapping(tool).get("function") or tool)


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (list, Mapping)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(each)
