"""Converts any PEFT LoRA adapter into the weights that a job starts from."""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from protocol.adapter import Layout, Vector, initial_weights
from protocol.bounded_json import parse_json
from protocol.codec import printable
from protocol.errors import UserError
from protocol.receipt import ADAPTER_FILE, CONFIG_FILE

MAX_RANK = 512
_PREFIX = "base_model.model."
_FACTOR = re.compile(rf"{re.escape(_PREFIX)}(.+)\.lora_([AB])\.weight")
# With any of these an adapter is more than two factors a layer, or means other base weights.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
)
_PLAIN_INITS = (True, False, "gaussian", "orthogonal", "eva")
_MERGE_ADVICE = "Merge it with `peertune merge`, and give the merged folder as --model."


class StartAdapter:
    """A user's adapter, converted to one rank and one scale, on whole kinds of layer.

    The converted adapter computes what the given one does. What that one lacks starts as a new
    job's would, with B at zero.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config: dict[str, Any] = parse_json((folder / CONFIG_FILE).read_bytes())
        self._require_plain()
        self._factors = self._read_factors()
        self.rank = max(len(a) for a, _ in self._factors.values())
        if self.rank > MAX_RANK:
            raise UserError(f"{folder} has rank {self.rank}, and a job's is at most {MAX_RANK}.")
        self._scales = {
            layer: self._scale(layer, len(a)) for layer, (a, _) in self._factors.items()
        }
        scales = list(self._scales.values())
        self._common_scale = max(sorted(set(scales)), key=scales.count)
        self.alpha = float(f"{self._common_scale * self.rank:.12g}")
        self.notes: list[str] = []

    def targets(self, kinds: Collection[str]) -> tuple[str, ...]:
        """List those of the model's kinds of linear layer that the adapter touches."""
        found = set()
        for layer in self._factors:
            matching = [kind for kind in kinds if f".{layer}".endswith(f".{kind}")]
            if not matching:
                raise UserError(
                    f"{self._folder} adapts {layer[:100]}, which is not a layer that a job can "
                    f"train in this model. If --model is its base: {_MERGE_ADVICE}"
                )
            found.update(matching)
        return tuple(sorted(found))

    def weights(self, layout: Layout) -> Vector:
        """Lay the adapter out as flat weights, and fill in `notes` for the user."""
        weights = initial_weights(layout, 0)
        views = {x.name: weights[span].reshape(x.shape) for x, span in layout.spans()}
        for layer, (a, b) in self._factors.items():
            into_a, into_b = (views.get(f"{_PREFIX}{layer}.lora_{x}.weight") for x in "AB")
            if (
                into_a is None
                or into_b is None
                or (a.shape[1], len(b)) != (into_a.shape[1], len(into_b))
            ):
                raise UserError(f"{self._folder} is for another model: {layer[:100]} does not fit.")
            into_a[: len(a)] = a
            into_b[:, : len(a)] = b * np.float32(self._scales[layer] / self._common_scale)
        if not np.isfinite(weights).all():
            raise UserError(f"{self._folder / ADAPTER_FILE} has values that are not finite.")
        given = sum(a.size + b.size for a, b in self._factors.values())
        self.notes = [f"It begins from the given adapter, at rank {self.rank}."]
        if given < layout.size:
            self.notes.append(
                f"That adapter grows from {given:,} to {layout.size:,} weights, to have one rank "
                "in every layer of its kinds. The new ones change nothing until they are trained."
            )
        return weights

    def _require_plain(self) -> None:
        config = self._config
        named = [name for name in _VARIANTS if config.get(name)]
        if config.get("bias", "none") != "none":
            named.append("bias")
        if config.get("init_lora_weights", True) not in _PLAIN_INITS:
            named.append("init_lora_weights")
        named += [x for x in config if x.endswith("_config") and x != "eva_config" and config[x]]
        if named:
            raise UserError(
                f'{self._folder} was made with "{named[0][:100]}", and a job trains plain LoRA. '
                + _MERGE_ADVICE
            )

    def _read_factors(self) -> dict[str, tuple[Vector, Vector]]:
        path = self._folder / ADAPTER_FILE
        try:
            tensors = load_file(path)
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} is not a safetensors file: {printable(error)}.") from error
        factors = {}
        for name in tensors:
            if not (match := _FACTOR.fullmatch(name)):
                raise UserError(
                    f"{path} holds {name[:100]}, which is no LoRA factor. {_MERGE_ADVICE}"
                )
            a, b = (tensors.get(f"{_PREFIX}{match[1]}.lora_{x}.weight") for x in "AB")
            if a is None or b is None or not _are_factors(a, b):
                raise UserError(f"{path} has no matching A and B for {match[1][:100]}.")
            factors[match[1]] = a.float().numpy(), b.float().numpy()
        if not factors:
            raise UserError(f"{path} holds no tensors.")
        return factors

    def _scale(self, layer: str, rank: int) -> float:
        """Find a layer's scale as PEFT does, from the first pattern that matches its name."""
        config, alpha = self._config, self._config.get("lora_alpha", 8)
        try:
            patterns = (config.get("alpha_pattern") or {}).items()
            alpha = next((x for key, x in patterns if re.match(rf"(.*\.)?({key})$", layer)), alpha)
            scale = float(alpha) / (math.sqrt(rank) if config.get("use_rslora") else rank)
        except (AttributeError, TypeError, ValueError, OverflowError, re.error):
            scale = math.nan
        if not 0 < scale < math.inf:
            raise UserError(f"{self._folder / CONFIG_FILE} gives {layer[:100]} no usable alpha.")
        return scale


def _are_factors(a: torch.Tensor, b: torch.Tensor) -> bool:
    is_real = a.is_floating_point() and b.is_floating_point()
    return is_real and a.ndim == b.ndim == 2 and len(a) == b.shape[1] > 0
