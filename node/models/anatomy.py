"""The dimensions that decide how much memory a model takes, read without loading it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from node.models.faults import Unusable
from node.models.layout import CONFIG, loaded_files, names_in, read_json

_LARGEST = 2**40


@dataclass(frozen=True)
class Anatomy:
    parameters: int
    layers: int
    width: int
    inner_width: int  # Of the feed-forward layers that one token passes through.
    heads: int
    vocabulary: int
    positions: int

    def adapter_parameters(self, rank: int) -> int:
        """About as many as an adapter on every linear layer has."""
        return rank * self.layers * (11 * self.width + 3 * self.inner_width)


def tensor_shapes(folder: Path) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    try:
        for name in loaded_files(folder, names_in(folder)):
            if name.endswith(".safetensors"):
                file: Any = safe_open(folder / name, framework="numpy")
                keys = file.keys()
                shapes |= {key: file.get_slice(key).get_shape() for key in keys}
    except SafetensorError as error:
        raise Unusable("its weights are cut short or damaged.") from error
    return shapes


def read_anatomy(folder: Path) -> Anatomy:
    """Families name these differently. What a config omits is guessed from the weights' number."""
    parameters = sum(math.prod(shape) for shape in tensor_shapes(folder).values())
    config = read_json(folder / CONFIG)
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]

    def named(*keys: str, otherwise: int) -> int:
        values = (config.get(key) for key in keys)
        return next((min(x, _LARGEST) for x in values if type(x) is int and x > 0), otherwise)

    layers = named("num_hidden_layers", "n_layer", "n_layers", "num_layers", otherwise=32)
    usual_width = math.isqrt(parameters // (12 * layers)) + 1
    width = named("hidden_size", "n_embd", "d_model", "dim", otherwise=usual_width)
    inner_keys = ("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim")
    return Anatomy(
        parameters=parameters,
        layers=layers,
        width=width,
        inner_width=named(*inner_keys, otherwise=4 * width)
        * named("num_experts_per_tok", otherwise=1),
        heads=named("num_attention_heads", "n_head", "n_heads", otherwise=width // 64 + 1),
        vocabulary=named("vocab_size", otherwise=2**17),
        positions=named("max_position_embeddings", "n_positions", otherwise=_LARGEST),
    )
