"""A depth limit for JSON, checked before parsing.

The parser's own guard is the recursion limit, which web3 raises so far that the C stack
overflows first.
"""

import re
from collections.abc import Iterator

MAX_DEPTH = 32

_TO_NEXT_BRACKET = re.compile(r'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+[\[\]{}]', re.DOTALL)


def is_too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return False
    return any(depth > MAX_DEPTH for _, depth in depths(text, 0, len(text)))


def depths(text: str, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """For each bracket outside a string, the position and the depth just after it."""
    depth = 0
    while match := _TO_NEXT_BRACKET.match(text, start, stop):
        start = match.end()
        depth += 1 if text[start - 1] in "[{" else -1
        yield start, depth
