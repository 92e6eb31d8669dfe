"""Tokenizers and adapters from folders, with no pickle, no remote code and no download."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModelForCausalLM
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer

from node.worker.compute.engine import load_model
from node.worker.messages import AdapterOnBase
from protocol.errors import PeerError, UserError
from protocol.receipt import ADAPTER_FILE

_SAFE: Any = {"trust_remote_code": False, "local_files_only": True}


def load_config(folder: str) -> Any:
    return AutoConfig.from_pretrained(folder, **_SAFE)


def load_tokenizer(folder: str) -> Any:
    with blaming(f"Cannot load the tokenizer in {folder}"):
        return AutoTokenizer.from_pretrained(folder, **_SAFE)


def load_base(folder: str) -> Any:
    try:
        return load_model(Path(folder), torch.float32, "sdpa")
    except PeerError as error:  # Here it is the user who chose the model.
        raise UserError(f"{folder}: {error}.") from error


def put_adapter_on(base: Any, source: AdapterOnBase) -> Any:
    """Stock PEFT only warns when an adapter's tensors are not those that its config implies."""
    folder = source.adapter_folder
    misfit = f"The adapter in {folder} does not fit the model in {source.model_folder}"
    with blaming(f"{ADAPTER_FILE} in {folder} is damaged"):
        safe_open(Path(folder) / ADAPTER_FILE, framework="pt")
    with blaming(misfit):
        config: Any = LoraConfig.from_pretrained(folder)
        config.inference_mode = True
        model: Any = PeftModelForCausalLM(base, config)
        loaded = model.load_adapter(
            folder, "default", torch_device="cpu", strict_adapter_check="ignore"
        )
    if loaded.missing_keys:
        raise UserError(f"{misfit}: it lacks {min(loaded.missing_keys):.200}.")
    if loaded.unexpected_keys:
        raise UserError(f"{misfit}: there is no place for {min(loaded.unexpected_keys):.200}.")
    return model.eval()


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Libraries refuse a damaged file with errors of every type."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise UserError(f"{what}: {cause}") from error
