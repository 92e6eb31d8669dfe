"""A file's bytes as text and lines, in whichever encoding it was saved."""

import io
import re
from collections.abc import Iterator
from functools import partial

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
# At the default of 0.2, ASCII with terminal colour codes passes for Chinese in UTF-16.
_MAX_MESS = 0.1
# With the default of five long samples, one odd word can rule out UTF-8.
_SAMPLES, _SAMPLE_BYTES = 20, 128
_CONTROLS = bytes([*range(0x09), *range(0x0E, 0x1A), *range(0x1C, 0x20)])
_SURROGATE = re.compile(r"[\ud800-\udfff]")
# Western text has a few accents in a word. A run of them is Cyrillic, Greek or East Asian.
_RUN_OF_ACCENTS = re.compile(rb"[\xc0-\xff]{4}|[\x80-\xff]{6}")


class TextFile:
    """A file of text, in which every line ending reads as `\\n`.

    The whole file is in memory while its encoding is found, and is streamed after that.
    """

    def __init__(self, source: Source) -> None:
        with source.open() as file:
            raw = file.read()
        # `preemptive_behaviour` would believe a row that merely quotes "charset=...".
        match = charset_normalizer.from_bytes(
            raw,
            cp_isolation=list(_ENCODINGS),
            threshold=_MAX_MESS,
            steps=_SAMPLES,
            chunk_size=_SAMPLE_BYTES,
            preemptive_behaviour=False,
        ).best()
        if match is None or _would_be_garbled(raw, match.encoding):
            raise _undecodable(source, raw)
        self.path = source.path
        self._source = source
        self._encoding = match.encoding
        self.notes: list[str] = []
        if match.encoding != "utf_8" and not match.bom:
            name = _ENCODINGS[match.encoding]
            self.notes.append(f"The file is not UTF-8, so it was read as {name}.")
        head = source.head.decode(match.encoding, "replace").lstrip("\ufeff")
        self.head = head.replace("\r\n", "\n").replace("\r", "\n")
        self.is_all_in_head = source.size_bytes == len(source.head)

    def read(self) -> str:
        with io.TextIOWrapper(self._source.open(), self._encoding) as file:
            return file.read()

    def lines(self) -> Iterator[str]:
        """Yield every line, without its end."""
        with io.TextIOWrapper(self._source.open(), self._encoding) as file:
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


def _would_be_garbled(raw: bytes, encoding: str) -> bool:
    """Whether to refuse the library's answer. Windows-1252 and UTF-16 decode almost any bytes."""
    if encoding == "cp1252":
        return not raw.decode("utf-8", "ignore").isascii() or bool(_RUN_OF_ACCENTS.search(raw))
    # In UTF-16, every space and line end has a zero byte.
    return encoding in ("utf_16_le", "utf_16_be") and b"\0" not in raw


def _undecodable(source: Source, raw: bytes) -> UserError:
    if b"\0" in raw:
        return UserError(
            f"{source.path}: this is a binary file, or UTF-16 that is damaged or cut short. "
            "Save it as JSONL, JSON, CSV, TSV or plain text, in UTF-8."
        )
    try:
        raw.decode("utf-8")
    except UnicodeDecodeError as error:
        location = RowLocation(source.path, len(raw[: error.start + 1].splitlines()))
        return UserError(
            f"{location}: holds bytes that are not UTF-8, so the file has another encoding or "
            "mixes two. Save the file as UTF-8."
        )
    return UserError(
        f"{source.path}: the encoding is unclear, as the text is very short or unusual. "
        "Add more rows, or save it as UTF-16 with a byte order mark."
    )


def find_damage(text: str) -> BadRow | None:
    if count_controls(text):
        return BadRow("damaged text", "holds binary control characters", "Remove them")
    return None


def is_damaged(text: str) -> bool:
    """Whether `text` holds half a character, which JSON can escape but no tokenizer takes."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def count_controls(text: str) -> int:
    """Count the control characters that typed text never has."""
    encoded = text.encode("utf-8", "surrogatepass")
    return len(encoded) - len(encoded.translate(None, _CONTROLS))
