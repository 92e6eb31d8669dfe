"""What a row of a user's file says, whatever the file's format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from protocol.errors import UserError

Role = Literal["system", "user", "assistant"]


@dataclass(frozen=True)
class Message:
    role: Role
    content: str
    labelled: bool = False


@dataclass(frozen=True)
class Conversation:
    """Has at least one labelled message, and never opens with one."""

    messages: tuple[Message, ...]


@dataclass(frozen=True)
class Text:
    content: str


Example = Conversation | Text


class BadRow(Exception):
    """A fault in one row. `reason` is the same for like faults, so that they can be counted."""

    def __init__(self, reason: str, detail: str, fix: str = "Fix the row") -> None:
        super().__init__(detail)
        self.reason = reason
        self.fix = fix

    def at(self, path: Path, line: int) -> UserError:
        return UserError(f"{path} line {line}: {self}. {self.fix} or pass --skip-bad-rows.")
