"""JSON from the other end of a JSON-RPC connection."""

import json
from itertools import accumulate
from typing import Any

MAX_DEPTH = 16
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def parse_json(body: bytes) -> Any:
    """Parse UTF-8 JSON, raising ValueError if it is malformed or nested too deeply.

    web3 and py-evm raise the recursion limit so far that deep nesting would overflow the C stack
    and end the process, so the depth is measured before the parser sees anything.
    """
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    brackets = outside_strings.translate(None, _NOT_BRACKETS)
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    if any(depth > MAX_DEPTH for depth in depths):
        raise ValueError(f"JSON is nested more than {MAX_DEPTH} deep")
    return json.loads(body.decode())
