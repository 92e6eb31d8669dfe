"""The command `check`: a dry run that shows a file's rows, tokens and price."""

import gc
import os
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from node.cli.job_steps import job_request
from node.cli.options import check_options, home_option, json_option
from node.cli.output import Json, printable, show, show_json
from node.cli.wording import coins

if TYPE_CHECKING:
    from bootstrap.network_file import NetworkFile

_SPAN_CHARS = 600


@click.command()
@click.argument("data", metavar="FILE")
@click.option("--model", required=True, help="A Hugging Face name, or a folder.")
@check_options
@click.option("--preview", type=click.IntRange(0, 1000), default=3, help="How many rows to show.")
@home_option
@json_option
def check(data: str, model: str, preview: int, home: Path, as_json: bool, **settings: Any) -> None:
    """Show what a job would train on, and spend nothing.

    FILE is a data file, a folder of them, or a Hub dataset's name. No node need be running.
    """
    _hide_torch()
    from node.data.readers.read import check_readable
    from node.jobs.dry_run import dry_run
    from node.jobs.request import JobRequest
    from node.models.metadata import load_metadata

    request = JobRequest(**job_request(data, model, settings))
    network = _network(home)
    check_readable(
        Path(request.data_file), skip_bad_rows=request.skip_bad_rows, columns=request.columns
    )
    metadata = load_metadata(request.model)
    gc.freeze()  # Or each collection would walk all of transformers again.
    try:
        found = dry_run(request, metadata, preview, network)
    finally:
        gc.unfreeze()
    if as_json:
        show_json(found)
        return
    _show_preview(found["preview"])
    _show_rows(found)
    _show_work(found, has_joined=network is not None)


def _hide_torch() -> None:
    """Hide torch from transformers. Importing it costs seconds and hundreds of megabytes."""
    if "torch" not in sys.modules and "transformers" not in sys.modules:
        modules: dict[str, Any] = sys.modules
        modules["torch"] = None
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"


def _network(home: Path) -> "NetworkFile | None":
    from bootstrap.network_file import read_network_file
    from node.store.home import Home

    path = Home(home).network_file
    return read_network_file(path) if path.is_file() else None


def _show_preview(rows: list[list[Json]]) -> None:
    for number, spans in enumerate(rows, 1):
        legend = "; the loss is on the «marked» tokens" if number == 1 else ""
        show(f"Row {number}{legend}", bold=True)
        # Each line is set off by a bar, so that no text in the file can pass for the report.
        click.echo("  | " + "".join(map(_styled, spans)).replace("\n", "\n  | ") + "\n")


def _styled(span: Json) -> str:
    text = span["text"]
    if (hidden := len(text) - _SPAN_CHARS) > 100:
        half = _SPAN_CHARS // 2
        text = f"{text[:half]} [... {hidden:,} characters ...] {text[-half:]}"
    # The file's own marks are escaped, like all that a terminal would act on or hide.
    text = "".join(
        each if each == "\n" or (each.isprintable() and each not in "«»") else ascii(each)[1:-1]
        for each in text
    )
    if not span["labelled"]:
        return text
    if os.environ.get("NO_COLOR"):
        return f"«{text}»"
    return "\n".join(click.style(line, fg="green") for line in f"«{text}»".split("\n"))


def _show_rows(found: Json) -> None:
    _line("Format", found["shape"])
    _line("Rows", f"{found['rows']:,} kept, {found['dropped']:,} dropped")
    for reason, count in found["dropped_by_reason"].items():
        first = found["first_dropped"].get(reason)
        _line("", f"{count:,} dropped: {reason}" + (f"; the first is {first}" if first else ""))
    if found["truncated"]:
        _line("", f"{found['truncated']:,} cut short at {found['max_length']:,} tokens")
    tokens, labelled = found["tokens"], found["labelled_tokens"]
    _line(
        "Tokens",
        f"{tokens:,}, of which {labelled:,} ({labelled / tokens:.0%}) count in the loss; "
        f"the longest row has {found['longest_row']:,}",
    )
    _line("Hash", f"{found['content_hash']} (equal for files that train alike)")
    for note in found["notes"]:
        _line("Note", note)


def _show_work(found: Json, *, has_joined: bool) -> None:
    if (work := found["work"]) is None:
        _line("No job", found["obstacle"], colour="red")
        return
    _line(
        "Work",
        f"{work['steps']:,} steps of {work['batch_size']} rows, about "
        f"{work['training_tokens']:,} tokens; {work['held_out_rows']} rows are held out to measure "
        "the loss",
    )
    if work["estimate_wei"] is not None:
        price = coins(work["estimate_wei"])
        _line("Price", f"about {price}, with the default LoRA settings and audit")
    elif not has_joined:
        _line("Price", "depends on the network, and this home has joined none")


def _line(label: str, text: str, colour: str | None = None) -> None:
    wrapped = textwrap.wrap(printable(text), 91, break_long_words=False, break_on_hyphens=False)
    show(f"{label:9}" + f"\n{'':9}".join(wrapped), colour=colour)
