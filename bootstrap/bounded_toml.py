"""TOML as people save it, within limits that keep the parser's work small."""

import codecs
import tomllib
from pathlib import Path
from typing import Any

MAX_BYTES = 64 * 1024
MAX_BRACKETS = 64
# The parser's memory grows with the square of a dotted key's length.
MAX_DOTS = 1024


def parse_toml(data: bytes, *, exact: bool = False) -> dict[str, Any]:
    """Parse TOML, raising `ValueError` if it is malformed or over a limit.

    With `exact`, a fraction is its digits as text, so none is rounded.
    """
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
    # Windows PowerShell's redirection writes UTF-16.
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8") from None
    if text.count("[") + text.count("{") > MAX_BRACKETS or text.count(".") > MAX_DOTS:
        raise ValueError("it has too many brackets or dots")
    return tomllib.loads(text, parse_float=_digits if exact else float)


def read_bounded(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def _digits(text: str) -> str:
    return text.replace("_", "").removeprefix("+")
