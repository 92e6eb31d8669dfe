"""An example: what one row of a user's file says, and where the row is, whatever the format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from node.common.data_errors import DataFileError
from protocol.codec import Record
from protocol.errors import UserError


class RowLocation(NamedTuple):
    """Both count from 1. A Parquet file has no lines, and a JSON array may have only one."""

    path: Path
    line: int = 0
    row: int = 0

    def __str__(self) -> str:
        if not self.line:
            return f"{self.path} row {self.row}"
        return f"{self.path} line {self.line}" + (f" (row {self.row})" if self.row else "")


class Columns(Record, frozen=True):
    """Either `text`, or both of the others. With none, the shape is detected."""

    prompt: str | None = None
    completion: str | None = None
    text: str | None = None


class Number(str):
    """A number, as its text."""

    __slots__ = ()


class Tidied(dict[str, Any]):
    """An object whose keys were lower-cased and stripped. `written` has them as they were."""

    __slots__ = ("written",)
    written: list[tuple[str, Any]]


Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(frozen=True)
class Message:
    role: Role
    content: str
    labelled: bool = False
    calls: tuple[ToolCall, ...] = ()
    # Only in a tool's result: the call that it answers, and the tool's name.
    call_id: str = ""
    tool_name: str = ""


@dataclass(frozen=True)
class Conversation:
    """Has at least one labelled message, and never opens with one."""

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()  # Each function's name, description and parameters.

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(each.calls or each.role == "tool" for each in self.messages)


@dataclass(frozen=True)
class Text:
    content: str


Example = Conversation | Text


class BadRow(Exception):
    """A fault in one row. `reason` is the same for like faults, so that they can be counted."""

    can_skip = True

    def __init__(self, reason: str, detail: str, fix: str = "Fix the row") -> None:
        super().__init__(detail)
        self.reason = reason
        self.fix = fix

    def at(self, place: RowLocation) -> UserError:
        skip = " or pass --skip-bad-rows" if self.can_skip else ""
        return DataFileError(f"{place}: {self}. {self.fix}{skip}.", place.path)


class OtherKindOfData(BadRow):
    """Training on the file's other rows would not give what its owner meant, so none is used."""

    can_skip = False

    def __init__(self, kind: str, sign: str, fix: str) -> None:
        super().__init__(kind, f"{sign} marks {kind}, which is not supported", fix)
