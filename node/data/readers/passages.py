"""Lines of plain text gathered into passages, each of which is worth a row."""

import re

MIN_PASSAGE_CHARS = 16
LONG_PASSAGE_CHARS = 2000

# Ellipsis, danda, and the Arabic and East Asian stops, then any closing quotes and brackets.
_SENTENCE_END = re.compile(
    r"[.!?\u2026\u0964\u061f\u3002\uff01\uff1f][\s\"')\]*_\u2019\u201d\u00bb\u300d\u300f]*\Z"
)


class Passage:
    """Lines of plain text that make one row.

    It runs to the first line that ends a sentence, so a heading stays with what follows it.
    """

    def __init__(self) -> None:
        self.first_line = 0
        self.text = ""

    def add(self, number: int, line: str) -> None:
        if self.text:
            self.text += "\n" + line
        else:
            self.first_line, self.text = number, line

    @property
    def is_complete(self) -> bool:
        if len(self.text) >= LONG_PASSAGE_CHARS:
            return True
        return len(self.text) >= MIN_PASSAGE_CHARS and bool(_SENTENCE_END.search(self.text[-16:]))
