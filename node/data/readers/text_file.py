"""A file's bytes as text and lines, in whichever encoding it was saved."""

import codecs
import io
import math
import re
from collections.abc import Iterator
from functools import partial
from typing import TextIO

import charset_normalizer

from node.data.readers.examples import BadRow, RowLocation
from node.data.readers.limits import MAX_ROW_CHARS
from node.data.readers.source import Source
from protocol.errors import UserError

# Given every code page to choose from, the library takes Windows-1252 for its neighbours.
_ENCODINGS = {
    "utf_8": "UTF-8",
    "utf_16": "UTF-16",
    "utf_16_le": "UTF-16",
    "utf_16_be": "UTF-16",
    "utf_32": "UTF-32",
    "cp1252": "Windows-1252",
}
_CONTROLS = bytes([*range(0x09), *range(0x0E, 0x1A), *range(0x1C, 0x20)])
_SURROGATE = re.compile(r"[\ud800-\udfff]")
# Western text has a few accents in a word. A run of them is Cyrillic, Greek or East Asian.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}|[\x80-\xff]{6}|\x00")


class TextFile:
    """A file of text, in which every line ending reads as `\\n`.

    The whole file is in memory while its encoding is found, and is streamed after that. Bytes
    that do not decode are kept for `find_damage`, so that they spoil only their own row.
    """

    def __init__(self, source: Source) -> None:
        with source.open() as file:
            raw = file.read()
        # No threshold, since real data can be messy. `preemptive_behaviour` would believe a row
        # that merely quotes "charset=...".
        matches = charset_normalizer.from_bytes(
            raw, cp_isolation=list(_ENCODINGS), threshold=math.inf, preemptive_behaviour=False
        )
        match = next((each for each in matches if each.bom or _fits(raw, each.encoding)), None)
        if match is None and raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise UserError(
                f"{source.path}: not valid UTF-16; it may be cut short. Save it as UTF-8."
            )
        self.path = source.path
        self._source = source
        self._encoding = match.encoding if match else "utf_8"
        self.notes: list[str] = []
        if match and not match.bom:
            name = _ENCODINGS[match.encoding]
            self.notes.append(f"The file is not UTF-8, so it was read as {name}.")
        head = source.head.decode(self._encoding, "replace").lstrip("\ufeff")
        self.head = head.replace("\r\n", "\n").replace("\r", "\n")
        self.is_all_in_head = source.size_bytes == len(source.head)

    def _open(self) -> TextIO:
        return io.TextIOWrapper(self._source.open(), self._encoding, "surrogateescape")

    def read(self) -> str:
        with self._open() as file:
            return file.read()

    def lines(self) -> Iterator[str]:
        """Yield every line, without its end."""
        with self._open() as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARS + 1), ""), 1):
                line = line.removesuffix("\n")
                if len(line) > MAX_ROW_CHARS:
                    raise UserError(
                        f"{RowLocation(self.path, number)}: "
                        f"longer than {MAX_ROW_CHARS:,} characters. "
                        "Put each row or paragraph on a line of its own."
                    )
                # Joined files keep a mark at each seam, and DOS tools end a file with Ctrl-Z.
                yield line.lstrip("\ufeff").rstrip("\x1a")

    def nonblank_lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line that is not blank, with its number and without its trailing spaces."""
        numbered = enumerate(self.lines(), 1)
        return ((number, text) for number, line in numbered if (text := line.rstrip()))


def _fits(raw: bytes, encoding: str) -> bool:
    """Whether a file with no byte order mark is in this encoding rather than in UTF-8.

    Windows-1252 and UTF-16 decode almost any bytes, so one damaged line must not garble the rest.
    """
    if encoding == "cp1252":
        has_utf_8 = not raw.decode("utf-8", "ignore").isascii()
        return not (raw.isascii() or has_utf_8 or _NOT_WESTERN.search(raw))
    if encoding in ("utf_16_le", "utf_16_be"):
        high_bytes = raw[1::2] if encoding == "utf_16_le" else raw[::2]
        return high_bytes.count(0) > len(high_bytes) // 4  # As in spaces, digits and quotes.
    return False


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
    """Count the control characters that typed text never has."""
    encoded = text.encode("utf-8", "surrogatepass")
    return len(encoded) - len(encoded.translate(None, _CONTROLS))
