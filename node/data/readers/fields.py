"""Getters that check one value of a record. `where` opens an error, as in `message 2: `."""

from collections.abc import Iterable
from typing import Any

from node.data.readers.examples import BadRow
from node.data.readers.jsonl import parse_record, quoted
from node.data.readers.text_file import is_damaged

Fields = dict[str, Any]


def field(record: Fields, key: str, where: str = "") -> Any:
    if key not in record:
        found = f" (found {quoted_list(record)})" if record else ""
        raise BadRow("missing key", f"{where}{quoted(key)} is missing{found}")
    return record[key]


def text_field(record: Fields, key: str, where: str = "", *, may_be_empty: bool = False) -> str:
    value = field(record, key, where)
    if not isinstance(value, str):
        reason = "null value" if value is None else "wrong type"
        raise BadRow(reason, f"{where}{quoted(key)} is {type_name(value)}, expected text")
    refuse_damage(value, key, where)
    if not may_be_empty and not value.strip():
        raise BadRow("empty value", f"{where}{quoted(key)} is empty")
    return str(value)


def optional_text(record: Fields, key: str, where: str = "") -> str:
    """Return the text, or "" if it is missing, null or blank. A table cannot leave a key out."""
    if record.get(key) is None:
        return ""
    text = text_field(record, key, where, may_be_empty=True)
    return text if text.strip() else ""


def list_field(record: Fields, key: str, where: str = "") -> list[Any]:
    value = parse_embedded_json(field(record, key, where), key, where)
    if not isinstance(value, list):
        raise BadRow("wrong type", f"{where}{quoted(key)} is {type_name(value)}, expected a list")
    return value


def optional_list(record: Fields, key: str, where: str = "") -> list[Any]:
    return [] if is_blank(record.get(key)) else list_field(record, key, where)


def object_of(value: Any, name: str) -> Fields:
    if not isinstance(value, dict):
        raise BadRow("wrong type", f"{name} is {type_name(value)}, expected an object")
    return value


def parse_embedded_json(value: Any, key: str, where: str = "") -> Any:
    """Parse a list or an object that came as JSON text, as it must in a table's cell."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return parse_record(f'{{"value": {value}}}')["value"]
    except BadRow as fault:
        if fault.reason != "not valid JSON":
            raise
        is_python = value.lstrip("[{ \n").startswith("'")
        cause = "is in Python's notation, not JSON" if is_python else "is not valid JSON"
        raise BadRow(
            fault.reason, f"{where}{quoted(key)} {cause}", "Write it with json.dumps"
        ) from fault


def refuse_damage(text: str, key: str, where: str = "") -> None:
    if is_damaged(text):
        raise BadRow("damaged text", f"{where}{quoted(key)} holds half of a Unicode character")
    if "\0" in text:
        raise BadRow("damaged text", f"{where}{quoted(key)} holds a NUL character")


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and value.strip() in ("", "[]"))


def quoted_list(keys: Iterable[str], most: int = 8) -> str:
    names = [quoted(key) for key in keys]
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def type_name(value: Any) -> str:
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
        case str():
            return "text"
        case _:
            return "binary data"
