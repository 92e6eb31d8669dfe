"""The requester's first step: tokenise and mask once, commit to the rows, lay out the adapter."""

import secrets
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from node.data.census import Census, group_rows
from node.data.prepare import TokenRow, prepare, resolve_max_length
from node.files import write_whole
from node.worker import lora
from node.worker.orders import Preparation, Prepare
from protocol.codec import encode
from protocol.errors import UserError
from protocol.rows import SALT_BYTES, Row, commit_rows


def prepare_job(order: Prepare) -> Preparation:
    model, tokenizer = _skeleton_and_tokenizer(order.model_folder)
    model_parameters = sum(value.numel() for value in model.parameters())
    targets = _targets(model, order.target_modules)
    transposed = lora.is_transposed(model, targets)

    max_length = resolve_max_length(order.max_length, lora.max_positions(model.config))
    prepared = prepare(
        Path(order.data_file),
        tokenizer,
        max_length=max_length,
        train_on_prompt=order.train_on_prompt,
        skip_bad_rows=order.skip_bad_rows,
        columns=order.columns,
    )
    census = Census()
    for row in prepared.rows:
        census.add(row)
    if obstacle := census.obstacle(order.data_file, len(model.get_input_embeddings().weight)):
        raise UserError(obstacle)

    notes = prepared.report(max_length) + census.notes
    groups = group_rows(prepared.rows)
    data, bundle = commit_rows([[_salted(row) for row in group] for group in groups])
    write_whole(Path(order.rows_file), encode(bundle))

    with torch.device("meta"):
        layout = lora.layout_of(lora.lora_parameters(lora.add_lora(model, order.rank, 1, targets)))
    return Preparation(
        data, layout, model_parameters, targets, transposed, prepared.shape, tuple(notes)
    )


def _skeleton_and_tokenizer(folder: str) -> tuple[Any, Any]:
    """The model's shapes without its weights, so that a laptop can prepare a job for any model."""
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


def _salted(row: TokenRow) -> Row:
    tokens = row.tokens.astype("<u4").tobytes()
    return Row(tokens, row.labelled.tobytes(), secrets.token_bytes(SALT_BYTES))
