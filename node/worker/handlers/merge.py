"""Merges an adapter into its base, giving a model that needs no PEFT."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from node.data.tokens import Encoder
from node.worker.compute.loading import as_user_error, load_adapter, load_base, load_tokenizer
from node.worker.compute.lora import max_positions
from node.worker.handlers.prompts import PromptBuilder, save_tokenizer
from node.worker.messages import Merge, Merged
from protocol.errors import LocalError, UserError

# Of the largest logit. Rounding in float32 stays far below it.
_TOLERANCE = 1e-3
_PROBE_TOKENS = 32


@torch.no_grad()
def merge_adapter(request: Merge) -> Merged:
    """Merge and save, then load the result and compare logits, so that a wrong merge fails."""
    source = request.source
    tokenizer = load_tokenizer(source.tokenizer_folder)
    Encoder(tokenizer)  # Refuses the empty one that a folder with no tokenizer gives.
    prompting = PromptBuilder(tokenizer, source.shape).describe() if source.shape else None
    stop_tokens = prompting.stop_tokens if prompting else ()
    try:
        save_tokenizer(tokenizer, Path(request.out_folder))
        probe, expected, parameters, untied = _write_weights(request, stop_tokens)
    except (OSError, SafetensorError) as error:
        raise LocalError(f"Cannot write the merged model: {error}") from error
    gc.collect()  # Two models may not fit at once.

    found = load_base(request.out_folder)(probe).logits
    if not found.isfinite().all():
        raise UserError(f"In {request.dtype} the merged model overflows. Use --dtype float32.")
    error_size = (found - expected).abs().max().item()
    if request.dtype == "float32" and error_size > _TOLERANCE * expected.abs().max().item():
        raise UserError(
            f"This adapter cannot be merged: the merged model's logits would be up to "
            f"{error_size:.3g} from the adapter's. Load it with PEFT instead."
        )
    return Merged(parameters, untied, error_size, prompting)


def _write_weights(
    request: Merge, stop_tokens: Sequence[int]
) -> tuple[torch.Tensor, torch.Tensor, int, bool]:
    base = load_base(request.source.model_folder)
    head, embeddings = base.get_output_embeddings(), base.get_input_embeddings()
    was_tied = head.weight is embeddings.weight
    length = min(_PROBE_TOKENS, max_positions(base.config) or _PROBE_TOKENS)
    probe = torch.linspace(0, len(embeddings.weight) - 1, length).long()[None]
    adapted = load_adapter(base, request.source)
    expected = adapted(probe).logits
    if not expected.isfinite().all():
        raise UserError("The adapter gives logits that are not finite, so it is damaged.")

    if was_tied:  # Or a change to one of the two would land on both.
        head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
    with as_user_error("This adapter cannot be merged"):
        merged = adapted.merge_and_unload(safe_merge=True)
    untied = was_tied and not _tie_if_equal(merged)
    _add_stop_tokens(merged.generation_config, stop_tokens)
    merged.to(getattr(torch, request.dtype)).save_pretrained(request.out_folder)
    return probe, expected, sum(value.numel() for value in merged.parameters()), untied


def _add_stop_tokens(generation: Any, tokens: Sequence[int]) -> None:
    """Add stop tokens: a template may end an answer with one that the base does not stop at."""
    known = generation.eos_token_id
    known = [known] if isinstance(known, int) else list(known or ())
    if added := [token for token in tokens if token not in known]:
        generation.eos_token_id = known + added
        generation._from_model_config = False  # Or loading would derive it from config.json again.


def _tie_if_equal(model: Any) -> bool:
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    is_tied = torch.equal(head.weight, embeddings.weight)
    if is_tied:
        head.weight = embeddings.weight
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = is_tied
    return is_tied
