"""Tools and calls to them: read from a record, and written out as plain messages."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from node.data.readers.examples import (
    BadRow,
    Conversation,
    JsonNumber,
    Message,
    NormalizedObject,
    ToolCall,
)
from node.data.readers.fields import (
    Fields,
    field,
    is_blank,
    object_of,
    optional_list,
    optional_text,
    parse_embedded_json,
    refuse_damage,
    text_field,
    type_name,
)
from node.data.readers.jsonl import quoted

TOOL_KEYS = ("tools", "functions")
PLAIN_FORM = (
    "tools are listed as JSON between <tools> tags in the first message, a call is "
    '<tool_call>{"name": ..., "arguments": ...}</tool_call>, and a result is a user message '
    "between <tool_response> tags"
)
_MAX_NUMBER_CHARS = 1000


def read_tools(record: Fields) -> tuple[dict[str, Any], ...]:
    tools = []
    for key in TOOL_KEYS:
        for number, item in enumerate(optional_list(record, key), 1):
            function = _function(item, f"tool {number}")
            text_field(function, "name", f"tool {number}: ")
            # The outer keys are the format's, and are normalised. What they hold is the user's.
            parts = {name: value for name, value in function.items() if value is not None}
            if "parameters" in parts:
                parts["parameters"] = parse_embedded_json(parts["parameters"], "parameters")
            parts.pop("type", None)
            tools.append(original_value(parts, key))
    return tuple(tools)


def read_calls(message: Fields, where: str) -> tuple[ToolCall, ...]:
    keys = (key for key in ("tool_calls", "function_call") if not is_blank(message.get(key)))
    return tuple(call for key in keys for call in calls_in(message, key, where))


def calls_in(message: Fields, key: str, where: str) -> tuple[ToolCall, ...]:
    value = parse_embedded_json(field(message, key, where), key, where)
    items = value if isinstance(value, list) and value else [value]
    return tuple(_call(item, f"{where}call {number}") for number, item in enumerate(items, 1))


def _call(item: Any, name: str) -> ToolCall:
    function, where = _function(item, name), f"{name}: "
    key = "parameters" if function.get("arguments") is None else "arguments"
    arguments = (
        {} if is_blank(function.get(key)) else parse_embedded_json(function[key], key, where)
    )
    return ToolCall(
        text_field(function, "name", where),
        original_value(object_of(arguments, where + quoted(key)), key, where),
        optional_text(item, "id", where),
    )


def _function(item: Any, name: str) -> Fields:
    """Unwrap {"type": "function", "function": ...}, which older formats leave out."""
    wrapped = object_of(item, name).get("function")
    return object_of(item if wrapped is None else wrapped, f'{name}: "function"')


def original_value(value: Any, key: str, where: str = "") -> Any:
    """Restore the keys and numbers as written: a model must learn `{"maxItems": 3}` exactly."""
    if isinstance(value, JsonNumber):
        number = json.loads(value) if len(value) <= _MAX_NUMBER_CHARS else math.inf
        if isinstance(number, float) and not math.isfinite(number):
            raise BadRow("wrong type", f"{where}{quoted(key)} holds a number that is too large")
        return number
    if isinstance(value, str):
        refuse_damage(value, key, where)
        return value
    if isinstance(value, list):
        return [original_value(item, key, where) for item in value]
    if isinstance(value, dict):
        pairs = value.original_pairs if isinstance(value, NormalizedObject) else value.items()
        return {
            original_value(name, key, where): original_value(item, key, where)
            for name, item in pairs
        }
    if value is None or isinstance(value, bool):
        return value
    raise BadRow("wrong type", f"{where}{quoted(key)} holds a value that is {type_name(value)}")


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def in_plain_form(conversation: Conversation) -> Conversation:
    """Rewrite a conversation with only system, user and assistant text, as `PLAIN_FORM` says."""
    messages = list(_plain_messages(conversation.messages))
    if conversation.tools:
        listing = "\n".join(["<tools>", *map(json_text, conversation.tools), "</tools>"])
        first = messages[0]
        # Not every template takes a system message, so none is added where a user speaks first.
        if first.role == "user":
            messages[0] = replace(first, content=f"{listing}\n\n{first.content}")
        elif first.role == "system":
            messages[0] = replace(first, content=f"{first.content}\n\n{listing}".lstrip())
        else:
            messages.insert(0, Message("system", listing))
    return Conversation(tuple(messages))


def _plain_messages(messages: tuple[Message, ...]) -> Iterator[Message]:
    results: list[str] = []
    for message in messages:
        if message.role == "tool":
            results.append(f"<tool_response>{message.content}</tool_response>")
            continue
        if results:
            yield Message("user", "\n".join(results))
            results = []
        calls = ({"name": call.name, "arguments": call.arguments} for call in message.calls)
        lines = [message.content, *(f"<tool_call>{json_text(call)}</tool_call>" for call in calls)]
        yield Message(message.role, "\n".join(filter(None, lines)), message.labelled)
    if results:
        yield Message("user", "\n".join(results))
