"""A list of messages, as OpenAI's format or ShareGPT's writes it."""

from typing import Any

from node.data.readers import tools
from node.data.readers.examples import BadRow, Message, OtherKindOfData, Role
from node.data.readers.fields import Fields, is_blank, object_of, optional_text, text_field
from node.data.readers.jsonl import quoted

MAX_MESSAGES = 256
_WEIGHT_KEYS = ("weight", "train", "training")  # OpenAI's, and Axolotl's two.
USED_KEYS = frozenset(
    {
        "role",
        "content",
        "from",
        "value",
        "tool_calls",
        "function_call",
        "tool_call_id",
        *_WEIGHT_KEYS,
    }
)

_CALL_TURN = "function_call"  # ShareGPT gives a call a turn of its own, with JSON as its text.
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    _CALL_TURN: "assistant",
}
_WEIGHTS = {"0": False, "0.0": False, "1": True, "1.0": True}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA = ("image", "audio", "video")
_MEDIA_KEYS = {key: medium for medium in _MEDIA for key in (medium, f"{medium}s", f"{medium}_url")}
_ONLY_TEXT = "Only text can be trained on"


def read_messages(items: list[Any], ignored_keys: set[str]) -> list[Message]:
    """Read the messages, labelling each answer unless its weight is 0. Adds to `ignored_keys`."""
    if len(items) > MAX_MESSAGES:
        raise BadRow("too many messages", f"more than {MAX_MESSAGES} messages", "Split the row")
    messages = []
    for number, item in enumerate(items, 1):
        message = _message(object_of(item, f"message {number}"), f"message {number}: ")
        if message.role != "tool" and not item.keys() <= USED_KEYS:
            ignored_keys.update(key for key in item.keys() - USED_KEYS if not is_blank(item[key]))
        messages.append(message)
    return messages


def refuse_media(record: Fields, where: str = "") -> None:
    for key in sorted(record.keys() & _MEDIA_KEYS.keys()):
        if not is_blank(record[key]):
            raise OtherKindOfData(f"{_MEDIA_KEYS[key]} data", f'{where}"{key}"', _ONLY_TEXT)


def _message(item: Fields, where: str) -> Message:
    refuse_media(item, where)
    is_sharegpt = item.get("role") is None and "from" in item
    role_key, key = ("from", "value") if is_sharegpt else ("role", "content")
    name = text_field(item, role_key, where).strip().lower()
    role = _ROLES.get(name)
    if role is None:
        raise BadRow(
            "unknown role",
            f"{where}the role is {quoted(name)}, expected system, user, assistant or tool",
        )
    labelled = _is_to_be_learned(item, where) and role == "assistant"
    if role == "tool":
        call_id, tool_name = (optional_text(item, each, where) for each in ("tool_call_id", "name"))
        return Message(role, _result(item, key, where), call_id=call_id, tool_name=tool_name)
    if name == _CALL_TURN:
        return Message(role, "", labelled, tools.calls_in(item, key, where))
    calls = tools.read_calls(item, where)
    if calls and role != "assistant":
        raise BadRow("wrong type", f"{where}only the assistant can call a tool")
    if calls and is_blank(item.get(key)):
        return Message(role, "", labelled, calls)
    content = _content(item, key, where, may_be_empty=role == "system" or bool(calls))
    return Message(role, content, labelled, calls)


def _is_to_be_learned(item: Fields, where: str) -> bool:
    is_learned = True
    for key in _WEIGHT_KEYS:
        weight = item.get(key)
        if isinstance(weight, str):
            weight = _WEIGHTS.get(weight, weight)
        if not (weight is None or isinstance(weight, bool)):
            raise BadRow("wrong type", f'{where}"{key}" must be 0 or 1')
        is_learned &= weight is not False
    return is_learned


def _content(item: Fields, key: str, where: str, *, may_be_empty: bool) -> str:
    parts = item.get(key)
    if isinstance(parts, list):
        texts = (_part(part, f"{where}part {number}") for number, part in enumerate(parts, 1))
        item = {key: "".join(texts)}
    return text_field(item, key, where, may_be_empty=may_be_empty)


def _part(value: Any, name: str) -> str:
    part, where = object_of(value, name), f"{name}: "
    refuse_media(part, where)
    part_type = optional_text(part, "type", where).lower() or "text"
    for medium in _MEDIA:
        if medium in part_type:
            raise OtherKindOfData(f"{medium} data", where + quoted(part_type), _ONLY_TEXT)
    if part_type not in _TEXT_PARTS:
        raise BadRow("wrong type", f'{where}the type is {quoted(part_type)}, expected "text"')
    return text_field(part, "text", where, may_be_empty=True)


def _result(item: Fields, key: str, where: str) -> str:
    """Return a tool's result as text. It may come as any JSON, as well as text or parts."""
    value = item.get(key)
    if isinstance(value, dict | bool) or (isinstance(value, list) and not _are_parts(value)):
        return tools.json_text(tools.original_value(value, key, where))
    return _content(item, key, where, may_be_empty=True)


def _are_parts(values: list[Any]) -> bool:
    types = (str(each.get("type")) if isinstance(each, dict) else "" for each in values)
    return bool(values) and all(any(word in t for word in ("text", *_MEDIA)) for t in types)
