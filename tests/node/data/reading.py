"""What the readers' tests share."""

import gzip

import pytest

from node.data.readers.examples import BadRow, Columns, Conversation, Message
from node.data.readers.read import DataFile, check_readable
from protocol.errors import UserError

SAVED_AS = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "joined files": lambda text: b"".join(x.encode("utf-8-sig") for x in text.splitlines(True)),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le, no mark": lambda text: text.encode("utf-16-le"),
    "utf-16-be, no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "ctrl-z": lambda text: text.encode() + b"\x1a",
}


def examples(path, **columns):
    return [row for _, row in DataFile(path, Columns(**columns)).rows()]


def pair(prompt, answer):
    return Conversation((Message("user", prompt), Message("assistant", answer, labelled=True)))


def refusal(path, **options):
    with pytest.raises(UserError) as caught:
        check_readable(path, **options)
    return str(caught.value).removeprefix(str(path))


def notes(path):
    file = DataFile(path)
    assert list(file.rows())
    return "\n".join(file.notes)


def first_error(path):
    """The message that a read of the whole file stops with."""
    with pytest.raises(UserError) as caught:
        for location, row in DataFile(path).rows():
            if isinstance(row, BadRow):
                raise row.at(location)
    return str(caught.value).removeprefix(str(path))
