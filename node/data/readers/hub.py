"""A data set on the Hugging Face Hub, saved as a local Parquet file."""

import hashlib
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from node.data.readers import limits
from node.data.readers.detect import DATA_SUFFIXES
from node.data.readers.jsonl import quoted
from node.data.readers.source import suffix_of
from protocol.errors import UserError

_BATCH_ROWS = 1000
# Older releases run a data set's own script.
_FIRST_SAFE_RELEASE = 4
# The owner is required: `datasets` takes a bare "csv" or "text" to mean the current folder's files.
_NAME = re.compile(
    r"(?:https://huggingface\.co/datasets/|hf://datasets/)?(\w[\w.-]*/\w[\w.-]*)/?", re.ASCII
)


def is_dataset_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text)) and suffix_of(Path(text)) not in DATA_SUFFIXES


def fetch_dataset(name: str, *, split: str | None = None, config: str | None = None) -> Path:
    """Download one split, by default `train`. No code of the data set's is run.

    The file's folder is named by its content, so a later fetch never changes a job's data.
    """
    match = _NAME.fullmatch(name)
    if match is None or not is_dataset_name(name):
        raise UserError(
            f"{name}: no such file. Check the path, or name a Hub data set as OWNER/NAME."
        )
    name, split = match[1], split or "train"
    datasets = _import_datasets(name)
    try:
        splits = datasets.load_dataset(name, config, streaming=True)
        if split not in splits:
            raise UserError(
                f"{name}: has no split {quoted(split)}. "
                f"Choose one with --split: {', '.join(map(quoted, map(str, splits)))}."
            )
        tables = splits[split].with_format("arrow").iter(batch_size=_BATCH_ROWS)
        return _save(name, split, tables, Path(datasets.config.HF_DATASETS_CACHE) / "peertune")
    except UserError:
        raise
    except Exception as error:  # It raises whatever its HTTP client and file readers do.
        raise UserError(f"{name}: {_explain(error)}") from error


def _import_datasets(name: str) -> Any:
    install = "pip install 'peertune[datasets]'"
    try:
        import datasets
    except ImportError as error:
        raise UserError(
            f"{name}: no such file. A Hub data set needs the `datasets` extra: {install}"
        ) from error
    if int(datasets.__version__.split(".")[0]) < _FIRST_SAFE_RELEASE:
        raise UserError(
            f"{name}: datasets {datasets.__version__} can run a data set's own code. "
            f"Upgrade it: {install}"
        )
    return datasets


def _save(name: str, split: str, tables: Iterable[Any], cache: Path) -> Path:
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        partial = Path(scratch, "rows.parquet")
        _write(name, tables, partial)
        if not partial.exists():
            raise UserError(f"{name}: the split {quoted(split)} is empty. Choose another.")
        with partial.open("rb") as file:
            folder = cache / hashlib.file_digest(file, "sha256").hexdigest()[:16]
        folder.mkdir(exist_ok=True)
        return partial.replace(folder / re.sub(r"[^\w.-]", "--", f"{name}.{split}.parquet"))


def _write(name: str, tables: Iterable[Any], path: Path) -> None:
    import pyarrow.parquet as pq

    from node.data.readers.parquet import require_text_columns

    writer, rows, size_bytes = None, 0, 0
    try:
        for table in tables:
            if writer is None:
                require_text_columns(name, table.schema)
                writer = pq.ParquetWriter(path, table.schema)
            rows, size_bytes = rows + table.num_rows, size_bytes + table.nbytes
            limits.require_rows(name, rows)
            limits.require_size(name, size_bytes)
            writer.write_table(table.cast(writer.schema))
    finally:
        if writer is not None:
            writer.close()


def _explain(error: Exception) -> str:
    message = "".join(filter(str.isprintable, " ".join(str(error).split())))[:400].rstrip(".")
    if "scripts are no longer supported" in message:
        return "this data set needs its own code to load, which is never run. Use a Parquet copy."
    if "Config name is missing" in message or "BuilderConfig" in message:
        return f"choose one of its configurations with --subset ({message.split(' Example')[0]})."
    if isinstance(error, FileNotFoundError):
        return (
            f"no such file, and no Hub data set that you can read ({message}). Check the name; "
            "for a private or gated one, run `hf auth login`."
        )
    if isinstance(error, ConnectionError):
        return (
            f"no such file, and the Hub cannot be reached ({message}). "
            "Check the path, the connection and HF_HUB_OFFLINE."
        )
    return f"the data set could not be fetched ({message}). Try again, or download its files."
