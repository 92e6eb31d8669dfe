"""The command `merge`: an adapter and its base model, written as one model."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from node.cli.job_steps import adapter_argument
from node.cli.options import PATH, json_option
from node.cli.output import say, show, show_json
from protocol.errors import UserError

base_option = click.option(
    "--model",
    metavar="FOLDER",
    help="Where the base model is. With a receipt, its files must be those that were trained on. "
    "[default: the adapter's own base]",
)


@click.command()
@click.argument("adapter")
@click.option("--out", type=PATH, required=True, metavar="DIR", help="A new or empty folder.")
@base_option
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    default="float32",
    help="A narrower type halves the size, and rounds away some of the adapter's change.",
)
@json_option
def merge(adapter: str, out: Path, model: str | None, dtype: str, as_json: bool) -> None:
    """Merge an adapter and its base into one model.

    ADAPTER is a folder or a Hub name.
    """
    from node.results.adapter_folder import open_adapter
    from node.results.model_card import merged_card
    from node.worker.blocking_client import blocking_worker
    from node.worker.messages import Merge, Merged
    from protocol.receipt import CARD_FILE

    with atomic_folder(out) as temporary:
        source, base = open_adapter(adapter_argument(adapter), model)
        say(f"Merging the adapter into {base.label}.")
        with blocking_worker("cpu") as worker:
            merged = worker.run(Merge(source, str(temporary), dtype), Merged)
        (temporary / CARD_FILE).write_text(merged_card(base, merged.prompting), "utf-8")
        files = sorted(path.name for path in temporary.iterdir())

    if as_json:
        return show_json(
            {
                "out": str(out.absolute()),
                "model": base.hub_name or source.model_folder,
                "dtype": dtype,
                "parameters": merged.parameters,
                "untied_embeddings": merged.untied,
                "max_logit_error": merged.max_logit_error,
                "files": files,
            }
        )
    if merged.untied:
        show("The adapter changes the tied embeddings or output layer, so the two are saved apart.")
    show(f"The merged model is in {out}: {merged.parameters:,} parameters in {dtype}.")
    return show(
        f"On a test input its logits are within {merged.max_logit_error:.2g} of the adapter's."
    )


@contextmanager
def atomic_folder(out: Path) -> Iterator[Path]:
    """Yield a temporary folder that becomes `out` in one step, or is deleted on failure."""
    try:
        target = Path(os.path.realpath(out))
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{out} already exists, and is never overwritten. Pass another --out.")
        nearest = next(parent for parent in target.parents if parent.exists())
        temporary = nearest / f".peertune-merge-{secrets.token_hex(4)}"
        try:
            temporary.mkdir()
            yield temporary
            for path in temporary.iterdir():
                path.chmod(
                    temporary.stat().st_mode & 0o666
                )  # safetensors writes for its owner alone.
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            target.parent.mkdir(parents=True, exist_ok=True)
            temporary.rename(target)  # Fails, if anything has been put there meanwhile.
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror}.") from error
