"""An example: what one row of a user's file says, and where the row is, whatever the format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from node.common.data_errors import DataFileError
from protocol.codec import Record
from protocol.errors import UserError


class RowLocation(NamedTuple):
    """Where a row is: its file, its line and its number.

    Both count from 1, and 0 means unknown. Parquet has no lines, and a JSON array may have only
    one.
    """

    path: Path
    line: int = 0
    row: int = 0

    def __str__(self) -> str:
        if not self.line:
            return f"{self.path} row {self.row}"
        return f"{self.path} line {self.line}" + (f" (row {self.row})" if self.row else "")


class Columns(Record, frozen=True):
    """The columns that the user named to train on.

    Either `text`, or both of the others. With none, the shape is detected.
    """

    prompt: str | None = None
    completion: str | None = None
    text: str | None = None


class JsonNumber(str):
    """A JSON number, kept as the text that was written."""

    __slots__ = ()


class NormalizedObject(dict[str, Any]):
    """A JSON object whose keys were lower-cased and stripped, with its original pairs."""

    __slots__ = ("original_pairs",)
    original_pairs: list[tuple[str, Any]]


Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class ToolCall:
    """The assistant's call of one tool."""

    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(frozen=True)
class Message:
    """One turn of a conversation. If it is `labelled`, its tokens count in the loss."""

    role: Role
    content: str
    labelled: bool = False
    calls: tuple[ToolCall, ...] = ()
    # Only in a tool's result: the call that it answers, and the tool's name.
    call_id: str = ""
    tool_name: str = ""


@dataclass(frozen=True)
class Conversation:
    """An example made of messages. At least one is labelled, but never the first."""

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()  # Each function's name, description and parameters.

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(each.calls or each.role == "tool" for each in self.messages)


@dataclass(frozen=True)
class Text:
    """An example of plain text, all of which is learned."""

    content: str


Example = Conversation | Text


class BadRow(Exception):
    """A fault in one row. `reason` is the same for like faults, so that they can be counted."""

    can_skip = True

    def __init__(self, reason: str, detail: str, fix: str = "Fix the row") -> None:
        super().__init__(detail)
        self.reason = reason
        self.fix = fix

    def at(self, location: RowLocation) -> UserError:
        skip = " or pass --skip-bad-rows" if self.can_skip else ""
        return DataFileError(f"{location}: {self}. {self.fix}{skip}.", location.path)


class OtherKindOfData(BadRow):
    """A row of a kind that is not supported, such as preference or image data.

    It cannot be skipped: training on the other rows would not give what the file's owner meant.
    """

    can_skip = False

    def __init__(self, kind: str, sign: str, fix: str) -> None:
        super().__init__(kind, f"{sign} marks {kind}, which is not supported", fix)
