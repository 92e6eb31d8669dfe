"""The dimensions that decide how much memory a model takes, read without loading it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from node.models.errors import UnusableModelError
from node.models.layout import CONFIG, file_names, loaded_files, read_json

MAX_HEADER_BYTES = 16 * 2**20
_MAX_DIMENSION = 2**40


@dataclass(frozen=True)
class ModelDimensions:
    """A model's sizes, under the same names for every family."""

    parameters: int
    layers: int
    width: int
    inner_width: int  # Of the feed-forward layers that one token passes through.
    heads: int
    vocabulary: int
    positions: int

    def adapter_parameters(self, rank: int) -> int:
        """Estimate the size of an adapter on every linear layer."""
        return rank * self.layers * (11 * self.width + 3 * self.inner_width)


class TensorHeader(NamedTuple):
    """What a weights file says of one tensor."""

    shape: list[int]
    dtype: str  # As safetensors names it, such as BF16.


def tensor_shapes(folder: Path) -> dict[str, list[int]]:
    return {name: header.shape for name, header in tensor_headers(folder).items()}


def tensor_headers(folder: Path) -> dict[str, TensorHeader]:
    headers: dict[str, TensorHeader] = {}
    names = loaded_files(folder, file_names(folder))
    paths = [folder / name for name in names if name.endswith(".safetensors")]
    if sum(map(_header_bytes, paths)) > MAX_HEADER_BYTES:
        raise UnusableModelError(
            "its weights are cut short or damaged, or list more tensors than any real model has."
        )
    try:
        for path in paths:
            file: Any = safe_open(path, framework="numpy")
            keys = file.keys()
            for key in keys:
                tensor = file.get_slice(key)
                headers[key] = TensorHeader(tensor.get_shape(), tensor.get_dtype())
    except SafetensorError as error:
        raise UnusableModelError("its weights are cut short or damaged.") from error
    return headers


def _header_bytes(path: Path) -> int:
    with path.open("rb") as file:
        return int.from_bytes(file.read(8), "little")


def read_dimensions(folder: Path) -> ModelDimensions:
    """Read a model's sizes from its config and its weights' headers.

    Families name them differently. What a config omits is guessed from the number of weights.
    """
    parameters = sum(math.prod(shape) for shape in tensor_shapes(folder).values())
    config = read_json(folder / CONFIG)
    sections = [x for x in (config, config.get("text_config")) if isinstance(x, dict)]

    def setting(*keys: str, default: int) -> int:
        """Take the largest: a stranger can add small ones under names that its family ignores."""
        values = (section.get(key) for section in sections for key in keys)
        return min(
            max((x for x in values if type(x) is int and x > 0), default=default), _MAX_DIMENSION
        )

    layers = setting("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=32)
    usual_width = math.isqrt(parameters // (12 * layers)) + 1
    width = setting("hidden_size", "n_embd", "d_model", "dim", default=usual_width)
    inner_keys = ("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim")
    return ModelDimensions(
        parameters=parameters,
        layers=layers,
        width=width,
        inner_width=setting(*inner_keys, default=4 * width)
        * setting("num_experts_per_tok", default=1),
        heads=setting("num_attention_heads", "n_head", "n_heads", default=width // 64 + 1),
        vocabulary=setting("vocab_size", default=2**17),
        positions=setting("max_position_embeddings", "n_positions", default=_MAX_DIMENSION),
    )
