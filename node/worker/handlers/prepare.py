"""The requester's first step: tokenise and mask once, commit to the rows, lay out the adapter."""

import secrets
from collections.abc import Iterable, Sequence
from datetime import date
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from node.common.data_errors import DataFileError
from node.common.files import write_atomically
from node.data.prepare import TokenRow, prepare, resolve_max_length
from node.data.stats import DatasetStats, group_rows
from node.worker.compute import lora
from node.worker.compute.loading import load_tokenizer
from node.worker.handlers.start_adapter import StartAdapter
from node.worker.messages import Preparation, Prepare, RowSettings, RowSource
from protocol.adapter import write_adapter
from protocol.codec import encode
from protocol.errors import UserError
from protocol.hashing import HashStream, content_hash, digest
from protocol.rows import SALT_BYTES, Row, commit_rows
from protocol.task import Dataset

_TOKENISING_LIBRARIES = ("peertune", "transformers", "tokenizers")


def prepare_job(request: Prepare) -> Preparation:
    """Write a job's token rows and any start adapter, and describe them for its spec."""
    model, tokenizer = _meta_model_and_tokenizer(request.model_folder)
    if request.tokenizer_folder not in (None, request.model_folder):
        tokenizer = load_tokenizer(str(request.tokenizer_folder))
    model_parameters = sum(value.numel() for value in model.parameters())
    start = None if request.start_folder is None else StartAdapter(Path(request.start_folder))
    targets = (
        start.targets(lora.linear_layers(model))
        if start
        else _targets(model, request.target_modules)
    )
    transposed = lora.is_transposed(model, targets)

    max_length = resolve_max_length(request.max_length, lora.max_positions(model.config))
    today = date.today()
    prepared = prepare(
        Path(request.data_file),
        tokenizer,
        max_length=max_length,
        train_on_prompt=request.train_on_prompt,
        skip_bad_rows=request.skip_bad_rows,
        columns=request.columns,
        today=today,
    )
    stats = DatasetStats()
    for row in prepared.rows:
        stats.add(row)
    if obstacle := stats.obstacle(request.data_file, None):
        raise DataFileError(obstacle, Path(request.data_file))
    if obstacle := stats.obstacle(request.data_file, len(model.get_input_embeddings().weight)):
        raise UserError(obstacle)

    notes = prepared.report(max_length) + stats.notes
    groups = group_rows(prepared.rows)
    salt_key = _salt_key(request.salt_key, prepared.rows)
    data = write_rows(Path(request.rows_file), groups, salt_key)
    settings = RowSettings(
        max_length=max_length,
        train_on_prompt=request.train_on_prompt,
        skip_bad_rows=request.skip_bad_rows,
        columns=request.columns,
        day=today.toordinal(),
        shape=prepared.shape,
        libraries=library_versions(),
    )

    with torch.device("meta"):
        adapted = lora.add_lora(model, start.rank if start else request.rank, 1, targets)
    layout = lora.layout_of(lora.lora_parameters(adapted))
    preparation = Preparation(
        data,
        layout,
        model_parameters,
        targets,
        transposed,
        prepared.shape,
        tuple(notes),
        source=RowSource(settings, salt_key, rows_digest(groups)),
    )
    if start is None or request.start_file is None:
        return preparation
    adapter = write_adapter(layout, start.weights(layout))
    write_atomically(Path(request.start_file), adapter)
    found = {"start_adapter": content_hash(adapter), "rank": start.rank, "alpha": start.alpha}
    return replace(preparation, notes=(*notes, *start.notes), **found)


def write_rows(path: Path, groups: Sequence[Sequence[TokenRow]], salt_key: bytes) -> Dataset:
    """Salt the rows, write them to `path`, and return the commitment to them."""
    salts = HashStream("salts", salt_key)
    data, bundle = commit_rows([[_salted(row, salts) for row in group] for group in groups])
    write_atomically(path, encode(bundle))
    return data


def rows_digest(groups: Iterable[Iterable[TokenRow]]) -> bytes:
    """Hash all of the rows with no salt, in the order that they are committed in."""
    return _chained("rows digest", b"", chain.from_iterable(groups))


def library_versions() -> str:
    """Name the versions of the code that turns a file into tokens."""
    return ", ".join(f"{name} {version(name)}" for name in _TOKENISING_LIBRARIES)


def _meta_model_and_tokenizer(folder: str) -> tuple[Any, Any]:
    """Build the model without its weights, so that a laptop can prepare a job for any model."""
    safe: Any = {"trust_remote_code": False, "local_files_only": True}
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                AutoConfig.from_pretrained(folder, **safe),
                attn_implementation="eager",
                trust_remote_code=False,
            )
        return model, AutoTokenizer.from_pretrained(folder, **safe)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0][:300]
        raise UserError(
            f"{folder} is not a causal language model with a tokenizer: {cause}"
        ) from None


def _targets(model: Any, asked: tuple[str, ...]) -> tuple[str, ...]:
    available = sorted(lora.linear_layers(model))
    for name in asked:
        if name not in available:
            raise UserError(
                f"The model has no linear layer named {name}. "
                f"Choose --target-modules from {', '.join(available)}."
            )
    return tuple(sorted(set(asked)) or available)


def _salt_key(key: bytes | None, rows: Iterable[TokenRow]) -> bytes:
    """Derive the key of these rows' salts. It depends on every row, so two jobs share none."""
    return secrets.token_bytes(32) if key is None else _chained("salt key", key, rows)


def _chained(tag: str, state: bytes, rows: Iterable[TokenRow]) -> bytes:
    for row in rows:
        state = digest(tag, state, row.tokens.astype("<u4").tobytes(), row.labelled.tobytes())
    return state


def _salted(row: TokenRow, salts: HashStream) -> Row:
    return Row(row.tokens.astype("<u4").tobytes(), row.labelled.tobytes(), salts.take(SALT_BYTES))
