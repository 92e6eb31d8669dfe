"""A limit on the nesting of JSON, checked before the text is parsed.

The parser's own guard is the recursion limit. web3 and py-evm raise that so far that deep nesting
would overflow the C stack and end the process.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

MAX_DEPTH = 16

_TO_NEXT_BRACKET = re.compile(r'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+[\[\]{}]', re.DOTALL)


def parse_json(body: bytes, max_depth: int = MAX_DEPTH) -> Any:
    """Parse UTF-8 JSON, raising ValueError if it is malformed or nested too deeply."""
    text = body.decode()
    if is_too_deep(text, max_depth):
        raise ValueError(f"JSON is nested more than {max_depth} deep")
    return json.loads(text)


def is_too_deep(text: str, max_depth: int) -> bool:
    if text.count("[") + text.count("{") <= max_depth:
        return False
    return any(depth > max_depth for _, depth in bracket_depths(text, 0, len(text)))


def bracket_depths(text: str, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Yield, for each bracket outside a string, the position and the depth just after it."""
    depth = 0
    while match := _TO_NEXT_BRACKET.match(text, start, stop):
        start = match.end()
        depth += 1 if text[start - 1] in "[{" else -1
        yield start, depth
