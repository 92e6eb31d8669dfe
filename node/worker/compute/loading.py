"""Loads models, tokenizers and adapters, with no pickle, no remote code and no download."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModelForCausalLM
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from node.worker.messages import AdapterOnBase
from protocol.errors import PeerError, UserError
from protocol.receipt import ADAPTER_FILE

_SAFE: Any = {"trust_remote_code": False, "local_files_only": True}


def load_config(folder: str) -> Any:
    return AutoConfig.from_pretrained(folder, **_SAFE)


def load_tokenizer(folder: str) -> Any:
    with as_user_error(f"Cannot load the tokenizer in {folder}"):
        return AutoTokenizer.from_pretrained(folder, **_SAFE)


def load_model(folder: Path, dtype: torch.dtype, attention: str) -> Any:
    """Load a causal language model, with eager attention if it lacks the kind asked for."""
    # Attention is always named, because a config could otherwise name code on the Hub.
    auto: Any = AutoModelForCausalLM
    try:
        model, loading = auto.from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation=attention,
            use_safetensors=True,
            trust_remote_code=False,
            local_files_only=True,
            output_loading_info=True,
        )
    except ValueError:
        if attention == "eager":
            raise
        return load_model(folder, dtype, "eager")  # Not every architecture has another kind.
    if loading["missing_keys"]:
        # They would be filled in at random, differently on every machine.
        raise PeerError(f"the model's files lack {min(loading['missing_keys'])}")
    return model


def load_base(folder: str) -> Any:
    """Load, in float32, a base model that this machine's user named."""
    try:
        return load_model(Path(folder), torch.float32, "sdpa")
    except PeerError as error:  # Here it is the user who chose the model.
        raise UserError(f"{folder}: {error}.") from error


def load_adapter(base: Any, source: AdapterOnBase) -> Any:
    """Put a PEFT adapter on `base`, and refuse one that does not fit it exactly.

    Stock PEFT only warns when an adapter's tensors are not those that its config implies.
    """
    folder = source.adapter_folder
    mismatch = f"The adapter in {folder} does not fit the model in {source.model_folder}"
    with as_user_error(f"{ADAPTER_FILE} in {folder} is damaged"):
        safe_open(Path(folder) / ADAPTER_FILE, framework="pt")
    with as_user_error(mismatch):
        config: Any = LoraConfig.from_pretrained(folder)
        config.inference_mode = True
        model: Any = PeftModelForCausalLM(base, config)
        loaded = model.load_adapter(
            folder, "default", torch_device="cpu", strict_adapter_check="ignore"
        )
    if loaded.missing_keys:
        raise UserError(f"{mismatch}: it lacks {min(loaded.missing_keys):.200}.")
    if loaded.unexpected_keys:
        raise UserError(f"{mismatch}: there is no place for {min(loaded.unexpected_keys):.200}.")
    return model.eval()


@contextmanager
def as_user_error(message: str) -> Iterator[None]:
    """Turn any error but a lack of memory into a `UserError` that starts with `message`.

    Libraries refuse a damaged file with errors of every type.
    """
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise UserError(f"{message}: {cause}") from error
