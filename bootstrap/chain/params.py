"""Parsing the untrusted parameters of JSON-RPC requests."""

import re
from typing import Any

from eth.constants import CREATE_CONTRACT_ADDRESS, ZERO_ADDRESS
from eth_typing import Address

from bootstrap.chain.errors import InvalidParamsError
from bootstrap.chain.evm import MAX_CALL_GAS, UnsignedCall

MAX_FILTER_VALUES = 1000
MAX_TOPICS = 4
# Keeps block times within SQLite's integers and the years that clients can show.
MAX_TIME_S = 2**36

_QUANTITY = re.compile("0x[0-9a-fA-F]{1,64}")
_DATA = re.compile("0x[0-9a-fA-F]*")


def quantity(value: object) -> int:
    if not isinstance(value, str) or not _QUANTITY.fullmatch(value):
        raise _invalid(value, "a hex quantity of at most 256 bits")
    return int(value, 16)


def seconds(value: object) -> int:
    number = value if type(value) is int else quantity(value)
    if not 0 <= number <= MAX_TIME_S:
        raise _invalid(value, f"0 to {MAX_TIME_S} seconds")
    return number


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise _invalid(value, "true or false")
    return value


def data(value: object) -> bytes:
    if not isinstance(value, str) or len(value) % 2 or not _DATA.fullmatch(value):
        raise _invalid(value, "hex bytes")
    return bytes.fromhex(value[2:])


def hash32(value: object) -> bytes:
    return _sized(value, 32)


def address(value: object) -> Address:
    return Address(_sized(value, 20))


def fields(value: object) -> dict[str, Any]:
    """Parse an object, leaving out its null members."""
    if not isinstance(value, dict):
        raise _invalid(value, "an object")
    return {name: member for name, member in value.items() if member is not None}


def call(value: object) -> UnsignedCall:
    given = fields(value)
    return UnsignedCall(
        sender=address(given["from"]) if "from" in given else ZERO_ADDRESS,
        to=address(given["to"]) if "to" in given else CREATE_CONTRACT_ADDRESS,
        value_wei=quantity(given.get("value", "0x0")),
        data=data(given.get("input", given.get("data", "0x"))),
        gas=quantity(given["gas"]) if "gas" in given else MAX_CALL_GAS,
    )


def address_filter(value: object) -> list[bytes]:
    return [address(choice) for choice in _choices(value)]


def topic_filter(value: object) -> list[list[bytes]]:
    if not isinstance(value, list) or len(value) > MAX_TOPICS:
        raise _invalid(value, f"a list of at most {MAX_TOPICS} topics")
    positions = [_choices(position) for position in value]
    return [[] if None in choices else list(map(hash32, choices)) for choices in positions]


def _choices(value: object) -> list[object]:
    choices = value if isinstance(value, list) else [value]
    if len(choices) > MAX_FILTER_VALUES:
        raise _invalid(value, f"at most {MAX_FILTER_VALUES} alternatives")
    return choices


def _sized(value: object, size_bytes: int) -> bytes:
    parsed = data(value)
    if len(parsed) != size_bytes:
        raise _invalid(value, f"{size_bytes} hex bytes")
    return parsed


def _invalid(value: object, expected: str) -> InvalidParamsError:
    return InvalidParamsError(f"invalid argument {value!r:.80}: expected {expected}")
