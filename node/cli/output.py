"""Printing: results to standard output, and progress to standard error. Peers' text stays text."""

import json
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import click

Json = dict[str, Any]
WIDTH = 100


def printable(text: object) -> str:
    return "".join(each if each.isprintable() or each == "\n" else "\ufffd" for each in str(text))


def say(text: str) -> None:
    click.echo(printable(text), err=True)


def complain(text: str) -> None:
    click.echo(click.style("Error: ", fg="red", bold=True) + printable(text), err=True)


def show(text: str = "", *, bold: bool = False, colour: str | None = None) -> None:
    click.secho(printable(text), bold=bold or None, fg=colour)


def show_wrapped(text: str, first: str = "", rest: str = "") -> None:
    """Show a paragraph, with `first` before its first line and `rest` before the others."""
    lines = textwrap.wrap(
        text, WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )
    show("\n".join(lines))


def duration(seconds: float) -> str:
    for unit, size, up_to in (("s", 1, 90), ("min", 60, 90), ("h", 3600, 48)):
        if seconds < size * up_to:
            return f"{max(1, round(seconds / size))} {unit}"
    return f"{seconds / 86400:.0f} days"


def show_json(document: Json) -> None:
    click.echo(json.dumps(document))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [["-" if cell is None else " ".join(str(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(headings, *lines, strict=True)]
    for at, line in enumerate([list(headings), *lines]):
        cells = (cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        show(("  " + "  ".join(cells)).rstrip(), bold=at == 0)
