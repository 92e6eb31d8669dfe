"""Ways to spoil bytes, text and nested values. None changes what it is given."""

import json
import math

import msgpack

from protocol.codec import _read_extension

NUMBERS = (
    *(0, 1, -1, 2, 255, 256, 2**31, 2**32, 2**53 - 1, 2**53, 2**63, 2**64 - 1, 2**64),
    *(-(2**63), -(2**63) - 1, 2**256 - 1, 2**256, 10**400, 10**4000),
    *(0.5, -0.0, 1e308, 5e-324, math.inf, -math.inf, math.nan),
)
TEXTS = (
    *("", " ", "\0", "\n", "\r", "\x1b[2J", "\x9b", "\u202e", "\u2028", "\ud800", "\U0001f600"),
    *("İ", "²", "\u0663", "0x", "0x0", "0x" + "f" * 64, "-1", "1e999", "null", "[]", "{}"),
    *('"', "\\", "/", ".", ",", "%", "{0}", "x" * 5000, "9" * 5000, "\x1b" * 500),
)
_SPLINTERS = (
    *(
        b"\0",
        b"\xff",
        b"\xc1",
        b"\xff" * 8,
        b"\0" * 8,
        b"\x7f\xff\xff\xff",
        b"\xdd\xff\xff\xff\xff",
    ),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"\xed\xa0\x80", b"\\ud800", b"\\u001b", b"\x1b", b"\r", b"\n"),
    *(b'"', b"\\", b",", b"\t", b"[", b"]", b"{", b"}", b"-", b"NaN", b"e999", b"9" * 5000),
    *(b"[" * 3000, b'{"a":' * 700, b"\x91" * 3000),
)
_ODD_IN_JSON = (*NUMBERS, *TEXTS, None, True, False, [], {}, [None], [[]], {"": None})
_ODD_IN_MSGPACK = (
    *(b"", b"\xff" * 32, {1: 2}, {b"a": 1, "a": 2}, msgpack.Timestamp(1), msgpack.ExtType(2, b"")),
    *(msgpack.ExtType(1, b"\1"), msgpack.ExtType(1, bytes(32))),
)


def damage_bytes(chance, data):
    for _ in range(chance.choice((1, 1, 1, 2, 4))):
        start = chance.randint(0, len(data))
        end = min(len(data), start + chance.choice((1, 1, 2, 4, 8, 32)))
        before, part, after = data[:start], data[start:end], data[end:]
        splinter = chance.choice(_SPLINTERS)
        flipped = bytes(byte ^ 1 << chance.randrange(8) for byte in part)
        data = chance.choice(
            (
                before + flipped + after,
                before + chance.randbytes(len(part)) + after,
                before + splinter + part + after,
                before + splinter + data[start + len(splinter) :],
                before + part + part + after,
                before + after,
                before,
            )
        )
    return data


def damage_text(chance, text):
    if chance.random() < 0.5:
        return damage_bytes(chance, text.encode(errors="replace")).decode(errors="surrogateescape")
    start = chance.randint(0, len(text))
    return text[:start] + chance.choice(TEXTS) + text[start + chance.choice((0, 1, 4, 10**6)) :]


def damage_value(chance, value, odd=_ODD_IN_JSON):
    """Changes one place, which is as likely to be deep as shallow."""
    return _changed_at(chance, value, chance.choice(list(_paths(value))), odd)


def damage_json(chance, data):
    if chance.random() < 0.3:
        return damage_bytes(chance, data)
    return json.dumps(damage_value(chance, json.loads(data))).encode()


def damage_msgpack(chance, data):
    if chance.random() < 0.3:
        return damage_bytes(chance, data)
    value = msgpack.unpackb(data, ext_hook=_read_extension)
    damaged = damage_value(chance, value, _ODD_IN_JSON + _ODD_IN_MSGPACK)
    return msgpack.packb(damaged, default=_big_integer, unicode_errors="surrogatepass")


def _big_integer(number):
    return msgpack.ExtType(1, (number % 2**256).to_bytes(32))


def _paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _paths(value[key], (*path, key))


def _changed_at(chance, value, path, odd):
    if not path:
        return chance.choice(odd) if chance.random() < 0.4 else _altered(chance, value, odd)
    copy = value.copy()
    if len(path) == 1 and chance.random() < 0.1:
        del copy[path[0]]
    else:
        copy[path[0]] = _changed_at(chance, value[path[0]], path[1:], odd)
    return copy


def _altered(chance, value, odd):
    """Mostly of the same type, so as to get past the check of types."""
    if chance.random() < 0.1:
        for _ in range(chance.choice((1, 11, 15, 100))):
            value = [value]
        return value
    match value:
        case bool():
            return not value
        case int() | float():
            return chance.choice((value + 1, value - 1, value * 2, chance.choice(NUMBERS)))
        case str():
            return damage_text(chance, value)
        case bytes():
            return damage_bytes(chance, value)
        case list():
            return chance.choice(([], value[::-1], value * 2, [*value, chance.choice(odd)]))
        case dict() if value and chance.random() < 0.5:
            old = chance.choice(list(value))
            new = damage_text(chance, old)
            return {new if key == old else key: item for key, item in value.items()}
        case dict():
            return value | {chance.choice(TEXTS): chance.choice(odd)}
    return chance.choice(odd)
