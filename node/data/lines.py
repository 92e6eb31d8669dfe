"""A file's bytes as numbered lines, in whichever encoding it was saved."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from protocol.errors import UserError

MAX_LINE_CHARS = 1_000_000
WINDOWS_1252 = "cp1252"

_CHUNK_BYTES = 2**20
# UTF-32 goes first: its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_DECODED_NON_ASCII = re.compile(r"[^\x00-\x7f\udc80-\udcff]")
# Western text has a few accents in a word. A run of them is Cyrillic, Greek or East Asian.
_UNDECODED_RUN = re.compile(r"[\udcc0-\udcff]{4}|[\udc80-\udcff]{6}")


def detect_encoding(path: Path, head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows in the zero half of each ASCII character.
    even_zeros, odd_zeros = head[0::2].count(0), head[1::2].count(0)
    if max(even_zeros, odd_zeros) > max(len(head) // 8, 8 * min(even_zeros, odd_zeros)):
        return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
    return WINDOWS_1252 if _is_windows_1252(path) else "utf-8"


def _is_windows_1252(path: Path) -> bool:
    """A file with any real UTF-8 in it is UTF-8, so one damaged line cannot garble the rest."""
    has_undecoded = False
    with path.open("rb") as file:
        chunks = iter(partial(file.read, _CHUNK_BYTES), b"")
        for text in codecs.iterdecode(chunks, "utf-8", "surrogateescape"):
            if "\0" in text:
                return False
            if not text.isascii():
                if _DECODED_NON_ASCII.search(text) or _UNDECODED_RUN.search(text):
                    return False
                has_undecoded = True
    return has_undecoded


def read_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Non-blank lines, without their ends. Undecodable bytes are left for `is_damaged`."""
    is_wide = encoding.startswith(("utf-16", "utf-32"))
    errors = "surrogatepass" if is_wide else "surrogateescape"
    with path.open(encoding=encoding, errors=errors) as file:
        try:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARS + 1), ""), 1):
                if len(line.removesuffix("\n")) > MAX_LINE_CHARS:
                    raise UserError(
                        f"{path} line {number}: longer than {MAX_LINE_CHARS:,} characters. "
                        "Put each row or paragraph on a line of its own."
                    )
                # Joined files keep a mark at each seam, and DOS tools end a file with Ctrl-Z.
                line = line.lstrip("\ufeff").rstrip("\x1a").rstrip()
                if line:
                    yield number, line
        except UnicodeDecodeError as error:
            raise UserError(
                f"{path}: not valid {encoding.upper()}; it may be cut short. Save it as UTF-8."
            ) from error


def is_damaged(text: str) -> bool:
    """Whether `text` holds undecodable bytes or half a character, which no tokenizer takes."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def count_controls(text: str) -> int:
    """Control characters that typed text never has."""
    return len(_CONTROL.findall(text))
