"""A file's bytes as text and numbered lines, in whichever encoding it was saved."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TextIO

from node.data.readers.examples import BadRow, RowLocation
from node.data.readers.limits import MAX_ROW_CHARS
from node.data.readers.source import Source
from protocol.errors import UserError

WINDOWS_1252 = "cp1252"

# UTF-32 goes first: its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_CONTROLS = bytes([*range(0x09), *range(0x0E, 0x1A), *range(0x1C, 0x20)])
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_DECODED_NON_ASCII = re.compile(r"[^\x00-\x7f\udc80-\udcff]")
# Western text has a few accents in a word. A run of them is Cyrillic, Greek or East Asian.
_UNDECODED_RUN = re.compile(r"[\udcc0-\udcff]{4}|[\udc80-\udcff]{6}")


class TextFile:
    """Every line ending reads as `\\n`. Undecodable bytes are left for `find_damage`."""

    def __init__(self, source: Source) -> None:
        self.path = source.path
        self.encoding = _detect_encoding(source)
        self._source = source
        head = source.head.decode(self.encoding, "replace").lstrip("\ufeff")
        self.head = head.replace("\r\n", "\n").replace("\r", "\n")
        self.is_all_in_head = source.size_bytes == len(source.head)

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        is_wide = self.encoding.startswith(("utf-16", "utf-32"))
        errors = "surrogatepass" if is_wide else "surrogateescape"
        with io.TextIOWrapper(self._source.open(), self.encoding, errors) as file:
            try:
                yield file
            except UnicodeDecodeError as error:
                raise UserError(
                    f"{self.path}: not valid {self.encoding.upper()}; it may be cut short. "
                    "Save it as UTF-8."
                ) from error

    def lines(self) -> Iterator[tuple[int, str]]:
        """Every line, without its end."""
        with self.open() as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARS + 1), ""), 1):
                line = line.removesuffix("\n")
                if len(line) > MAX_ROW_CHARS:
                    raise UserError(
                        f"{RowLocation(self.path, number)}: "
                        f"longer than {MAX_ROW_CHARS:,} characters. "
                        "Put each row or paragraph on a line of its own."
                    )
                # Joined files keep a mark at each seam, and DOS tools end a file with Ctrl-Z.
                yield number, line.lstrip("\ufeff").rstrip("\x1a")

    def filled_lines(self) -> Iterator[tuple[int, str]]:
        return ((number, text) for number, line in self.lines() if (text := line.rstrip()))


def _detect_encoding(source: Source) -> str:
    head = source.head
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows in the zero half of each ASCII character.
    even_zeros, odd_zeros = head[0::2].count(0), head[1::2].count(0)
    if max(even_zeros, odd_zeros) > max(len(head) // 8, 8 * min(even_zeros, odd_zeros)):
        return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
    return WINDOWS_1252 if _is_windows_1252(source) else "utf-8"


def _is_windows_1252(source: Source) -> bool:
    """A file with any real UTF-8 in it is UTF-8, so one damaged line cannot garble the rest."""
    has_undecoded = False
    for text in codecs.iterdecode(source.chunks(), "utf-8", "surrogateescape"):
        if "\0" in text:
            return False
        if not text.isascii():
            if _DECODED_NON_ASCII.search(text) or _UNDECODED_RUN.search(text):
                return False
            has_undecoded = True
    return has_undecoded


def find_damage(text: str) -> BadRow | None:
    if is_damaged(text):
        return BadRow(
            "damaged text",
            "holds bytes that are not UTF-8, so the file has another encoding or mixes two",
            "Save the file as UTF-8",
        )
    if count_controls(text):
        return BadRow("damaged text", "holds binary control characters", "Remove them")
    return None


def is_damaged(text: str) -> bool:
    """Whether `text` holds undecodable bytes or half a character, which no tokenizer takes."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def count_controls(text: str) -> int:
    """Control characters that typed text never has."""
    encoded = text.encode("utf-8", "surrogatepass")
    return len(encoded) - len(encoded.translate(None, _CONTROLS))
