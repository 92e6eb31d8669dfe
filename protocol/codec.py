"""Canonical msgpack: each record has exactly one encoding, so its hash names it."""

from collections.abc import Sized
from typing import Annotated, Any, ClassVar, TypeVar

import msgpack
import msgspec
from msgspec import Meta

from protocol.errors import PeerError, excerpt

MAX_DEPTH = 12
MAX_ARRAY_ITEMS = 2**21
_BIG_INTEGER = 1  # The extension type for amounts of wei that msgpack's 64 bits cannot hold.

Hash = Annotated[bytes, Meta(min_length=32, max_length=32)]
PeerKey = Annotated[bytes, Meta(min_length=32, max_length=32)]
Address = Annotated[str, Meta(pattern=r"^0x[0-9a-fA-F]{40}\Z")]
Count = Annotated[int, Meta(ge=0, lt=2**53)]
Wei = Annotated[int, Meta(ge=0)]


class Record(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A frozen value, validated on the way in.

    Defaults are left out of the encoding, so a later release can add a field without changing
    the hash of any earlier record.
    """

    # The JSON form has every other field, default or not. These were added to a record that
    # released receipts hold, whose text must not change, so they are left out while None.
    OMITTED_FROM_JSON: ClassVar[tuple[str, ...]] = ()


class TaggedRecord(Record, frozen=True):
    """A record that is stored, signed or routed under its `TAG`.

    The tag is part of a released format, and never changes. The class's name may.
    """

    TAG: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "TAG" not in vars(cls):
            raise TypeError(f"{cls.__name__} needs a TAG of its own")


R = TypeVar("R", bound=Record)


def encode(record: Record) -> bytes:
    """Return the record's one canonical encoding."""
    packed: bytes = msgpack.packb(_canonical(msgspec.to_builtins(record, builtin_types=(bytes,))))
    return packed


def decode(data: bytes, kind: type[R]) -> R:
    """Parse untrusted bytes, refusing anything but the canonical encoding of a valid `kind`."""
    try:
        plain = _canonical(_unpack(data), packing=False)
        record = msgspec.convert(plain, kind, builtin_types=(bytes,))
        # A field of any type lets through values that have no encoding, such as timestamps.
        is_canonical = encode(record) == data
    except (ValueError, TypeError, msgpack.UnpackException, msgspec.ValidationError) as error:
        raise PeerError(f"malformed {kind.__name__}: {printable(error)}") from error
    if not is_canonical:
        raise PeerError(f"malformed {kind.__name__}: not in canonical form")
    return record


def printable(error: Exception) -> str:
    """Return an error's message in a form that is safe to show, since it can quote its input."""
    return excerpt(str(error)) or type(error).__name__


def max_items(size_bytes: int) -> int:
    """Return how many items a record of this size may hold in all its maps and arrays.

    One byte can ask for an item that takes a hundred bytes of memory.
    """
    return 2**16 + size_bytes // 8


def _unpack(data: bytes) -> Any:
    # msgpack allocates an array as soon as it reads its length, so first see that it is all there.
    scanner = msgpack.Unpacker(max_buffer_size=max(len(data), 1))
    scanner.feed(data)
    scanner.skip()
    del scanner
    items_left = max_items(len(data))

    def count(container: Sized) -> Sized:
        nonlocal items_left
        items_left -= 1 + len(container)
        if items_left < 0:
            raise ValueError("too many items for its size")
        return container

    longest = min(items_left, MAX_ARRAY_ITEMS)
    return msgpack.unpackb(
        data,
        ext_hook=_read_extension,
        list_hook=count,
        object_hook=count,
        max_array_len=longest,
        max_map_len=longest,
    )


def _canonical(value: Any, depth: int = 0, *, packing: bool = True) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        return {key: _canonical(value[key], depth + 1, packing=packing) for key in sorted(value)}
    if isinstance(value, list | tuple):
        return [_canonical(item, depth + 1, packing=packing) for item in value]
    if packing and isinstance(value, int) and value >= 2**64:
        return msgpack.ExtType(_BIG_INTEGER, value.to_bytes(32))
    return value + 0.0 if isinstance(value, float) else value  # Minus zero becomes zero.


def _read_extension(code: int, data: bytes) -> int:
    if code != _BIG_INTEGER or len(data) != 32:
        raise ValueError(f"unknown extension type {code}")
    return int.from_bytes(data)
