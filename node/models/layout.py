"""Which of a model's files transformers would load, and which models are never loaded."""

import importlib.util
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from node.models.errors import UnusableModelError
from protocol.bounded_json import parse_json

MAX_JSON_BYTES = 32 * 2**20
MAX_JSON_DEPTH = 32

CONFIG = "config.json"
_ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_SHARD_NAME = re.compile(r"\w[\w.-]{0,95}\.safetensors")
TOKENIZER_AND_GENERATION_FILES = frozenset(
    {
        "added_tokens.json",
        "chat_template.jinja",
        "chat_template.json",
        "generation_config.json",
        "merges.txt",
        "sentencepiece.bpe.model",
        "special_tokens_map.json",
        "spiece.model",
        "tokenizer.json",
        "tokenizer.model",
        "tokenizer_config.json",
        "vocab.json",
        "vocab.txt",
    }
)
_CAUSAL_ARCHITECTURES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def file_names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if path.is_file()}


def check_layout(names: Collection[str]) -> None:
    """Refuse a set of file names that is not a whole model in safetensors."""
    # Even beside full weights, transformers would load the adapter on top, unpinned.
    if _ADAPTER_CONFIG in names:
        raise UnusableModelError(
            f"this is an adapter, not a model (it has {_ADAPTER_CONFIG}). "
            "Name its base model, or merge the two first."
        )
    if CONFIG not in names:
        raise UnusableModelError(f"it has no {CONFIG}. Name a model in the transformers format.")
    if WEIGHTS not in names and INDEX not in names:
        raise UnusableModelError(
            f"it has no {WEIGHTS}, and other weight formats are never loaded. "
            "Convert it with save_pretrained, or choose another model."
        )


def loaded_files(folder: Path, names: Collection[str]) -> list[str]:
    """List which of `names` decide what the model computes. Reads only config and index."""
    check_layout(names)
    check_config(read_json(folder / CONFIG))
    if WEIGHTS in names:
        return [CONFIG, WEIGHTS]
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise UnusableModelError(f"{INDEX} lists no weights. Save or download the model again.")
    for shard in weight_map.values():
        if not isinstance(shard, str) or not _SHARD_NAME.fullmatch(shard):
            raise UnusableModelError(
                f"{INDEX} points to {shard!a:.80}, which is not a safetensors file inside the "
                "model's folder. Save the model again with save_pretrained."
            )
        if shard not in names:
            raise UnusableModelError(
                f"the shard {shard} is missing. Save or download the model again."
            )
    return sorted({CONFIG, INDEX, *weight_map.values()})


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size <= MAX_JSON_BYTES:
        with suppress(ValueError):
            if isinstance(value := parse_json(path.read_bytes(), MAX_JSON_DEPTH), dict):
                return value
    raise UnusableModelError(
        f"{path.name} is not a usable JSON object. Save or download the model again."
    )


def check_config(config: dict[str, Any]) -> None:
    """Refuse a model that needs remote code or unpinned files, is quantised, or is not causal."""
    if _needs_remote_code(config):
        raise UnusableModelError(
            "it needs remote code, which is never run. Choose a model that transformers supports."
        )
    for key, value in _settings(config):
        if key == "quantization_config" and value is not None:
            raise UnusableModelError(
                "it is quantised, so it cannot be audited. Name the original model."
            )
        if key in ("transformers_weights", "configuration_files"):
            raise UnusableModelError(
                f'"{key}" in {CONFIG} would load unpinned files. Remove the key.'
            )
        # An implementation with a slash in its name is a kernel that is fetched from the Hub.
        if "_implementation" in key and "/" in str(value):
            raise UnusableModelError(f"{key!a:.80} in {CONFIG} names remote code. Remove the key.")
    architectures = config.get("architectures")
    if config.get("is_encoder_decoder") or (
        isinstance(architectures, list)
        and architectures
        and not any(str(name).endswith(_CAUSAL_ARCHITECTURES) for name in architectures)
    ):
        raise UnusableModelError(
            "it is not a causal language model. Choose a text-generation model."
        )


def _settings(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield key, value
        if isinstance(value, dict):
            yield from _settings(value)


def _needs_remote_code(config: dict[str, Any]) -> bool:
    """Check whether the model needs code that transformers does not ship.

    An `auto_map` alone does not decide it: models such as Phi-3 point to their own copy of code
    that transformers also has.
    """
    auto_map = config.get("auto_map")
    if not auto_map:
        return False
    model_type = str(config.get("model_type"))
    if not isinstance(auto_map, dict) or not re.fullmatch(r"\w{1,64}", model_type):
        return True
    module = f"modeling_{model_type}"
    if f"{module}." not in str(auto_map.get("AutoModelForCausalLM", f"{module}.")):
        return True
    package = importlib.util.find_spec("transformers")
    if package is None or package.origin is None:
        return True
    return not (Path(package.origin).parent / "models" / model_type / f"{module}.py").is_file()
