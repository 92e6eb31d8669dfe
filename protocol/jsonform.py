"""Records as JSON values that people can read: hex for bytes, and names for codes."""

from contextlib import suppress
from enum import IntEnum
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from protocol.codec import Record, decode, encode, printable
from protocol.errors import PeerError

R = TypeVar("R", bound=Record)
_type_info = cache(inspect.type_info)


def to_json(value: Any) -> Any:
    if isinstance(value, Record):
        fields = msgspec.structs.asdict(value).items()
        omitted = value.OMITTED_FROM_JSON
        return {name: to_json(x) for name, x in fields if x is not None or name not in omitted}
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, bytes):
        return "0x" + value.hex()
    if isinstance(value, IntEnum):
        return value.name.lower()
    return value


def from_json(value: Any, kind: type[R]) -> R:
    """Undo `to_json`. Raises `ValueError`, naming the field, if `value` is not a valid `kind`."""
    try:
        plain = _restore(value, _type_info(kind))
        # JSON holds values that have no encoding, and so could never be hashed or stored.
        return decode(encode(msgspec.convert(plain, kind, builtin_types=(bytes,))), kind)
    except OverflowError as error:
        raise ValueError("a number is out of range") from error
    except (msgspec.ValidationError, UnicodeError, PeerError) as error:
        raise ValueError(printable(error)) from error


def _restore(value: Any, info: inspect.Type) -> Any:
    """Undo `to_json` wherever the value has the expected form, and leave the rest to validation."""
    match info, value:
        case inspect.StructType(fields=fields), dict():
            types = {field.name: field.type for field in fields}
            restored = {
                key: _restore(item, types.get(key, inspect.AnyType()))
                for key, item in value.items()
            }
            is_array = info.array_like and list(restored) == list(types)
            return list(restored.values()) if is_array else restored
        case inspect.VarTupleType(item_type=item_type), list():
            return [_restore(item, item_type) for item in value]
        case inspect.UnionType(types=options), _:
            return _restore(value, options[0])
        case inspect.BytesType(), str():
            with suppress(ValueError):
                return bytes.fromhex(value.removeprefix("0x"))
        case inspect.EnumType(cls=cls), str() if issubclass(cls, IntEnum):
            return cls.__members__.get(value.upper(), value)
    return value
