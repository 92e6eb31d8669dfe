"""A Parquet file as records. Each row passes through JSON, so that it reads as in JSONL."""

import datetime
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from node.data.readers import limits
from node.data.readers.examples import BadRow, RowLocation
from node.data.readers.jsonl import Records, quoted, read_record
from node.data.readers.limits import MAX_DEPTH
from node.data.readers.source import Source
from protocol.bounded_json import is_too_deep
from protocol.errors import UserError

_BATCH_ROWS = 128
_BUFFER_BYTES = 2**20
_PANDAS_INDEX = "__index_level_"
_MEDIA_KINDS = {"image": "image", "img": "image", "audio": "audio", "video": "video"}

_Convert = Callable[[Any], Any]


def read_parquet(source: Source) -> Records:
    number = 0
    try:
        with _seekable(source) as stream:
            file = pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            _require_limits(source.path, file.metadata)
            require_text_columns(source.path, file.schema_arrow)
            converters = {
                field.name: _converter(field.type)
                for field in file.schema_arrow
                if not field.name.startswith(_PANDAS_INDEX)
            }
            size_bytes = 0
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                # The footer counts a repeated value only once.
                size_bytes += batch.nbytes
                limits.require_size(source.path, size_bytes)
                for row in batch.to_pylist():
                    number += 1
                    if any(row[name] is not None for name in converters):
                        location = RowLocation(source.path, row=number)
                        yield location, _record(location, row, converters)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        where = f" after row {number}" if number else ""
        raise UserError(
            f"{source.path}: the Parquet file cannot be read{where}; it may be damaged or cut "
            f"short ({quoted(str(error))}). Copy or save it again."
        ) from error


def require_text_columns(data: Path | str, schema: Any) -> None:
    """Refuse columns that are binary, repeated or nested too deep.

    Training on the text around an image would teach the model to make the image up.
    """
    seen = set()
    for field in schema:
        name = field.name.strip().lower()
        if name in seen:
            raise UserError(f"{data}: two columns are named {quoted(name)}. Rename one.")
        seen.add(name)
        types = [field.type]
        for _ in range(MAX_DEPTH):
            if any(map(_is_binary, types)):
                kind = next((kind for word, kind in _MEDIA_KINDS.items() if word in name), None)
                raise UserError(
                    f"{data}: the column {quoted(field.name)} holds "
                    f"{f'{kind} data' if kind else 'binary data, such as images'}, which is not "
                    "supported. Keep only columns of text."
                )
            types = [inner for outer in types for inner in _inner_types(outer)]
        if types:
            raise UserError(
                f"{data}: the column {quoted(field.name)} is nested more than {MAX_DEPTH} levels "
                "deep. Flatten or remove it."
            )


def _require_limits(path: Path, metadata: Any) -> None:
    limits.require_rows(path, metadata.num_rows)
    groups = range(metadata.num_row_groups)
    limits.require_size(path, sum(metadata.row_group(index).total_byte_size for index in groups))
    if metadata.num_columns > limits.MAX_COLUMNS:
        raise UserError(
            f"{path}: more than {limits.MAX_COLUMNS:,} columns. Keep those to train on."
        )


@contextmanager
def _seekable(source: Source) -> Iterator[IO[bytes]]:
    """Open the file, unpacked to disk if it is gzip.

    Parquet is read from its end, and gzip seeks backwards only by starting again.
    """
    if not source.is_gzip:
        with source.open() as file:
            yield file
        return
    with tempfile.TemporaryFile() as unpacked:
        unpacked.writelines(source.chunks())
        unpacked.seek(0)
        yield unpacked


def _record(
    location: RowLocation, row: dict[str, Any], converters: dict[str, _Convert]
) -> dict[str, Any] | BadRow:
    try:
        text = _ENCODER.encode({name: convert(row[name]) for name, convert in converters.items()})
    except BadRow as fault:
        return fault
    if len(text) > limits.MAX_ROW_CHARS:
        raise UserError(f"{location}: longer than {limits.MAX_ROW_CHARS:,} characters. Split it.")
    return read_record(text)


def _converter(kind: Any) -> _Convert:
    """Return a function from a value of this type to the one that JSON would have held."""
    convert: _Convert
    if pa.types.is_struct(kind):
        fields = {field.name: _converter(field.type) for field in kind}

        # A struct has every field that any row has, with null where the row had none.
        def convert(value: Any) -> Any:
            return {
                name: fields[name](item)
                for name, item in value.items()
                if item is not None or name == "content"
            }
    elif pa.types.is_map(kind):
        convert_item = _converter(kind.item_type)

        def convert(value: Any) -> Any:
            return {str(key): convert_item(item) for key, item in value}
    elif pa.types.is_nested(kind):
        convert_item = _converter(kind.value_type)

        def convert(value: Any) -> Any:
            return [convert_item(item) for item in value]
    elif pa.types.is_float32(kind):
        convert = _shortest_float32
    elif isinstance(kind, pa.JsonType):
        convert = _parsed_json
    else:
        return lambda value: value
    return lambda value: None if value is None else convert(value)


def _shortest_float32(value: float) -> float:
    """Round to the shortest decimal that is the same float32: 0.1 and not 0.10000000149."""
    return float(str(np.float32(value)))


def _parsed_json(text: str) -> Any:
    if is_too_deep(text, MAX_DEPTH):
        raise BadRow("nested too deep", f"nested more than {MAX_DEPTH} levels deep")
    try:
        return json.loads(text)
    except ValueError:
        raise BadRow("not valid JSON", "a JSON column holds text that is not JSON") from None


def _inner_types(kind: Any) -> list[Any]:
    if pa.types.is_dictionary(kind):
        return [kind.value_type]
    if isinstance(kind, pa.BaseExtensionType):
        return [] if isinstance(kind, pa.UuidType) else [kind.storage_type]
    return [kind.field(index).type for index in range(kind.num_fields)]


def _is_binary(kind: Any) -> bool:
    return bool(
        pa.types.is_binary(kind)
        or pa.types.is_large_binary(kind)
        or pa.types.is_fixed_size_binary(kind)
        or pa.types.is_binary_view(kind)
    )


def _as_text(value: Any) -> str:
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_as_text)
