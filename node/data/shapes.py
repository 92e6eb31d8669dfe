"""Which keys a record has, and the example that they make."""

from collections.abc import Iterable
from typing import Any

from node.data.examples import BadRow, Conversation, Example, Message, Role, Text
from node.data.jsonl import quoted
from node.data.lines import is_damaged

MAX_MESSAGES = 256

MESSAGES = "messages"
PROMPT_COMPLETION = "prompt/completion"
QUESTION_ANSWER = "question/answer"
TEXT = "text"
# In order of preference, for records that fit several.
SHAPE_KEYS = {
    MESSAGES: ("messages",),
    PROMPT_COMPLETION: ("prompt", "completion"),
    QUESTION_ANSWER: ("question", "answer"),
    TEXT: ("text",),
}

_OTHER_SHAPES = {
    "Alpaca": {"instruction", "output"},
    "Dolly": {"instruction", "response"},
    "ShareGPT": {"conversations"},
}
# Ignoring any of these would teach the model something other than what the row means.
_UNSUPPORTED_KEYS = {
    "rejected": "preference data",
    "image": "image data",
    "images": "image data",
    "tools": "tool use",
    "functions": "tool use",
    "tool_calls": "tool use",
    "function_call": "tool use",
}
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}


def detect_shape(record: dict[str, Any]) -> str:
    _refuse_unsupported(record)
    for shape, keys in SHAPE_KEYS.items():
        if all(key in record for key in keys):
            return shape
    fix = 'Use "text", "prompt" and "completion", "question" and "answer", or "messages"'
    for name, other_keys in _OTHER_SHAPES.items():
        if other_keys <= record.keys():
            raise BadRow(f"{name} row", f"the {name} shape is not supported", fix)
    found = f"the keys {listed(record)}" if record else "no keys"
    raise BadRow("unknown keys", f"found {found}", fix)


def to_example(record: dict[str, Any], shape: str) -> Example:
    _refuse_unsupported(record)
    if shape == TEXT:
        return Text(_text(record, "text", may_be_empty=True))
    if shape == MESSAGES:
        return _conversation(_field(record, "messages"))
    prompt, answer = (_text(record, key) for key in SHAPE_KEYS[shape])
    # Unpaired preference data marks the answers to avoid with a false label.
    if record.get("label") is False:
        raise BadRow("preference data", '"label" is false, and preference data is not supported')
    return Conversation((Message("user", prompt), Message("assistant", answer, labelled=True)))


def listed(keys: Iterable[str]) -> str:
    names = [quoted(key) for key in keys]
    return ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")


def _refuse_unsupported(record: dict[str, Any], where: str = "") -> None:
    for key, kind in _UNSUPPORTED_KEYS.items():
        if record.get(key):
            raise BadRow(kind, f'{where}"{key}" marks {kind}, which is not supported', "Remove it")


def _conversation(items: Any) -> Conversation:
    if not isinstance(items, list):
        raise BadRow("wrong type", f'"messages" is {_kind(items)}, expected a list')
    if len(items) > MAX_MESSAGES:
        raise BadRow("too many messages", f"more than {MAX_MESSAGES} messages", "Split the row")
    messages = tuple(_message(item, number) for number, item in enumerate(items, 1))
    if not any(message.labelled for message in messages):
        raise BadRow("no answer", '"messages" has no assistant answer to learn from')
    return Conversation(messages)


def _message(item: Any, number: int) -> Message:
    where = f"message {number}: "
    if not isinstance(item, dict):
        raise BadRow("wrong type", f"message {number} is {_kind(item)}, expected an object")
    _refuse_unsupported(item, where)
    name = _text(item, "role", where)
    role = _ROLES.get(name.strip().lower())
    if role is None:
        raise BadRow(
            "unknown role", f"{where}the role is {quoted(name)}, expected system, user or assistant"
        )
    weight = item.get("weight")
    if weight not in (None, "0", "0.0", "1", "1.0"):
        raise BadRow("wrong type", f'{where}"weight" must be 0 or 1')
    # A greeting that opens the conversation answers nothing.
    labelled = role == "assistant" and number > 1 and weight not in ("0", "0.0")
    return Message(role, _text(item, "content", where, may_be_empty=role == "system"), labelled)


def _field(record: dict[str, Any], key: str, where: str = "") -> Any:
    if key not in record:
        found = f" (found {listed(record)})" if record else ""
        raise BadRow("missing key", f'{where}"{key}" is missing{found}')
    return record[key]


def _text(record: dict[str, Any], key: str, where: str = "", *, may_be_empty: bool = False) -> str:
    value = _field(record, key, where)
    if not isinstance(value, str):
        reason = "null value" if value is None else "wrong type"
        raise BadRow(reason, f'{where}"{key}" is {_kind(value)}, expected text')
    if is_damaged(value):
        raise BadRow("damaged text", f'{where}"{key}" holds half of a Unicode character')
    if "\0" in value:
        raise BadRow("damaged text", f'{where}"{key}" holds a NUL character')
    if not may_be_empty and not value.strip():
        raise BadRow("empty value", f'{where}"{key}" is empty')
    return value


def _kind(value: Any) -> str:
    match value:
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case float():
            return "NaN or infinite"
        case list():
            return "a list"
        case dict():
            return "an object"
        case _:
            return "text"
