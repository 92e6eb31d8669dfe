"""The requester's first step: tokenise and mask once, commit to the rows, lay out the adapter."""

import secrets
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from node.data.prepare import Prepared, TokenRow, prepare
from node.files import write_whole
from node.worker import lora
from node.worker.orders import Preparation, Prepare
from protocol.codec import encode
from protocol.errors import UserError
from protocol.rows import SALT_BYTES, Row, commit_rows, largest_group
from protocol.task import MAX_ROW_TOKENS, MAX_ROWS

DEFAULT_MAX_LENGTH = 1024


def prepare_job(order: Prepare) -> Preparation:
    model, tokenizer = _skeleton_and_tokenizer(order.model_folder)
    model_parameters = sum(value.numel() for value in model.parameters())
    targets = _targets(model, order.target_modules)
    transposed = lora.is_transposed(model, targets)

    longest = min(lora.max_positions(model.config) or MAX_ROW_TOKENS, MAX_ROW_TOKENS)
    max_length = order.max_length or min(DEFAULT_MAX_LENGTH, longest)
    if max_length > longest:
        raise UserError(f"--max-length {max_length} is over this model's limit of {longest}.")
    prepared = prepare(
        Path(order.data_file),
        tokenizer,
        max_length=max_length,
        train_on_prompt=order.train_on_prompt,
        skip_bad_rows=order.skip_bad_rows,
    )
    if max(row.tokens.max() for row in prepared.rows) >= len(model.get_input_embeddings().weight):
        raise UserError("The model's tokenizer gives tokens that the model has no embedding for.")

    notes = _notes(prepared, max_length)
    groups = _group(order.data_file, prepared.rows, notes)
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


def _group(name: str, rows: list[TokenRow], notes: list[str]) -> list[list[TokenRow]]:
    """Rows by prompt. A prompt that most rows share tells them nothing, so those go by content."""
    if not 2 <= len(rows) <= MAX_ROWS:
        raise UserError(
            f"{name} gives {len(rows):,} rows. A job needs from 2 to {MAX_ROWS:,}, since some are "
            "held out to measure the result."
        )
    limit = largest_group(len(rows))
    by_prompt = defaultdict(list)
    for row in rows:
        by_prompt[row.prompt_key].append(row)

    groups = []
    for group in by_prompt.values():
        if len(group) <= limit:
            groups.append(group)
            continue
        notes.append(f"{len(group):,} rows share one prompt, so it is held out and trained on.")
        by_content = defaultdict(list)
        for row in group:
            by_content[row.tokens.tobytes()].append(row)
        groups += by_content.values()
    if (copies := max(map(len, groups))) > limit:
        raise UserError(
            f"{name}: {copies:,} of its {len(rows):,} rows are the same row, so no fair set can be "
            "held out. Remove the copies, and use --epochs to repeat the data."
        )
    return groups


def _salted(row: TokenRow) -> Row:
    tokens = row.tokens.astype("<u4").tobytes()
    return Row(tokens, row.labelled.tobytes(), secrets.token_bytes(SALT_BYTES))


def _notes(prepared: Prepared, max_length: int) -> list[str]:
    notes = list(prepared.notes)
    notes += [f"Rows dropped: {count:,} ({reason})." for reason, count in prepared.dropped.items()]
    if prepared.truncated:
        notes.append(f"Rows cut short at {max_length} tokens: {prepared.truncated:,}.")
    return notes
