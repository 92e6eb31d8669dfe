"""A base model that stays loaded while one task's LoRA adapter after another is put on it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from transformers.pytorch_utils import Conv1D

from node.models.dimensions import read_dimensions
from node.worker.compute.batch import as_tensor
from node.worker.compute.loading import load_model
from node.worker.compute.lora import (
    add_lora,
    layout_of,
    linear_layers,
    lora_parameters,
)
from protocol.adapter import Layout, Vector
from protocol.errors import PeerError
from protocol.task import Precision, Recipe

_DTYPES = {Precision.FLOAT32: torch.float32, Precision.BFLOAT16: torch.bfloat16}


class LoraModel:
    """A frozen base model on one device, with at most one adapter on it.

    `module` is the transformers model, which PEFT changes in place. `layout` and
    `adapter_parameters` describe the adapter, in the same order, and are empty before `adapt`.
    """

    def __init__(
        self, folder: Path, precision: Precision, device: torch.device, attention: str = "sdpa"
    ) -> None:
        self.device = device
        self.dtype = _DTYPES[precision]
        self.module = load_model(folder, self.dtype, attention).to(device)
        self.dimensions = read_dimensions(folder)
        self.vocabulary: int = self.module.get_input_embeddings().weight.shape[0]
        self.base_parameter_count = sum(value.numel() for value in self.module.parameters())
        self.base_layers = [
            layer for layer in self.module.modules() if isinstance(layer, torch.nn.Linear | Conv1D)
        ]
        self.layout = Layout(())
        self.adapter_parameters: list[torch.nn.Parameter] = []
        self._peft_model: Any = None
        self._lora_settings: tuple[int, float, tuple[str, ...]] | None = None
        self._base_norms: dict[torch.nn.Module, float] = {}

    def is_adapted_for(self, recipe: Recipe) -> bool:
        return self._lora_settings == _lora_settings(recipe)

    def adapt(self, recipe: Recipe) -> None:
        """Put on an adapter with the recipe's rank, alpha and layers, in place of any other."""
        if self._peft_model is not None:
            self._peft_model.unload()
        self._peft_model = self._lora_settings = None
        unknown = set(recipe.target_modules) - linear_layers(self.module).keys()
        if unknown:
            raise PeerError(f"the model has no linear layer named {min(unknown)}")
        self._peft_model = add_lora(self.module, *_lora_settings(recipe))
        self._peft_model.eval()  # No dropout anywhere: a step must be repeatable.
        parameters = lora_parameters(self._peft_model)
        self.adapter_parameters = list(parameters.values())
        self.layout = layout_of(parameters)
        self._lora_settings = _lora_settings(recipe)

    def weight_bytes(self) -> int:
        return sum(value.nbytes for value in self.module.parameters())

    @torch.no_grad()
    def set_weights(self, weights: Vector) -> None:
        """Copy flat weights into the adapter on `module`."""
        sizes = [parameter.numel() for parameter in self.adapter_parameters]
        chunks = torch.split(as_tensor(weights).to(self.device), sizes)
        for parameter, chunk in zip(self.adapter_parameters, chunks, strict=True):
            parameter.copy_(chunk.view_as(parameter))

    @torch.no_grad()
    def adapter_strength(self, weights: Vector) -> float:
        """Measure ‖ΔW‖ / ‖W‖ at these weights, averaged over the adapted layers."""
        self.set_weights(weights)
        strengths = []
        layers: list[Any] = [each for each in self.module.modules() if isinstance(each, LoraLayer)]
        for layer in layers:
            base = layer.base_layer
            if base not in self._base_norms:
                self._base_norms[base] = max(base.weight.double().norm().item(), 1e-30)
            a, b = layer.lora_A.default.weight.double(), layer.lora_B.default.weight.double()
            change = ((a @ a.T) * (b.T @ b)).sum().abs().sqrt().item()  # Without forming BA.
            strengths.append(layer.scaling["default"] * change / self._base_norms[base])
        return float(np.mean(strengths))


def _lora_settings(recipe: Recipe) -> tuple[int, float, tuple[str, ...]]:
    return recipe.rank, recipe.alpha, recipe.target_modules
