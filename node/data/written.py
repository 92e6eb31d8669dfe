"""What a reader keeps of a value's first form, since tool calls must be learnt as written."""

from typing import Any


class Number(str):
    """A number, as its text."""

    __slots__ = ()


class Tidied(dict[str, Any]):
    """An object whose keys were lower-cased and stripped. `written` has them as they were."""

    __slots__ = ("written",)
    written: list[tuple[str, Any]]
