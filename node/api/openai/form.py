"""A multipart form, read as it arrives, so that its file is never held in memory."""

from collections.abc import Callable

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from node.api.errors import RefusalError

MAX_OVERHEAD_BYTES = 16 * 1024  # All that is not the file: headers, boundaries and other fields.
_HELD_BACK_BYTES = 1024  # What the parser may keep while it sees whether a boundary has begun.
Write = Callable[[bytes], object]


class Form:
    def __init__(self, content_type: str, open_file: Callable[[str], Write]) -> None:
        """`open_file` is given the name of the one file, and says where its bytes go."""
        self.fields: dict[str, bytearray] = {}
        self._open_file = open_file
        self._has_file = self._in_file = self._has_ended = False
        self._overhead_bytes = 0
        self._header, self._value, self._disposition = bytearray(), bytearray(), b""
        self._write: Write = len
        kind, options = parse_options_header(content_type)
        boundary = options.get(b"boundary", b"")
        if kind.lower() != b"multipart/form-data" or not 1 <= len(boundary) <= 70:
            raise RefusalError("Send the file as multipart/form-data.", param="file")
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_part,
                "on_part_data": self._take,
                "on_end": self._end,
            },
        )

    def feed(self, chunk: bytes) -> None:
        self._overhead_bytes += len(chunk)
        try:
            self._parser.write(chunk)
        except FormParserError as error:
            raise RefusalError(f"The form is malformed: {error}.", param="file") from error
        if self._overhead_bytes > MAX_OVERHEAD_BYTES + _HELD_BACK_BYTES:
            message = f"Apart from its file, the form is over {MAX_OVERHEAD_BYTES:,} bytes."
            raise RefusalError(message, status=413)

    def finish(self) -> None:
        if not self._has_ended:
            raise RefusalError("The form was cut short. Upload the file again.", param="file")
        if not self._has_file:
            raise RefusalError("The form has no part called file, with a filename.", param="file")

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = bytes(self._value)
        self._header.clear()
        self._value.clear()

    def _begin_part(self) -> None:
        _, options = parse_options_header(self._disposition)
        name, self._disposition = options.get(b"name", b"").decode(errors="replace"), b""
        self._in_file = name == "file" and b"filename" in options
        if not self._in_file:
            self._write = self.fields.setdefault(name, bytearray()).extend
        elif self._has_file:
            raise RefusalError("The form has two files. Upload one at a time.", param="file")
        else:
            self._has_file = True
            self._write = self._open_file(options[b"filename"].decode(errors="replace"))

    def _take(self, data: bytes, start: int, end: int) -> None:
        if self._in_file:
            self._overhead_bytes -= end - start
        self._write(data[start:end])

    def _end(self) -> None:
        self._has_ended = True
