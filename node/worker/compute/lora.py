"""Adds a LoRA adapter to a model through PEFT, and lists the adapter's tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from protocol.adapter import Layout, Tensor


def linear_layers(model: Any) -> dict[str, torch.nn.Module]:
    """Find one example of each kind of layer that can be adapted, by the name that PEFT matches."""
    head = model.get_output_embeddings()
    layers: dict[str, torch.nn.Module] = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head:
            parts = name.split(".")
            layers[".".join(parts[-2:] if parts[-1].isdigit() else parts[-1:])] = module
    return layers


def is_transposed(model: Any, targets: Sequence[str]) -> bool:
    """Check whether any target is a `Conv1D`, as in GPT-2, which stores its weight transposed."""
    layers = linear_layers(model)
    return any(isinstance(layers[target], Conv1D) for target in targets)


def add_lora(model: Any, rank: int, alpha: float, targets: Sequence[str]) -> Any:
    scale: Any = alpha  # PEFT takes a float, though it declares an integer.
    config = LoraConfig(
        r=rank,
        lora_alpha=scale,
        target_modules=list(targets),
        lora_dropout=0.0,
        fan_in_fan_out=is_transposed(model, targets),
        task_type="CAUSAL_LM",
    )
    return get_peft_model(model, config)


def lora_parameters(model: Any) -> dict[str, torch.nn.Parameter]:
    """List the trainable tensors under their saved names, in the layout's order."""
    named = model.named_parameters()
    found = {name.replace(".default.", "."): value for name, value in named if value.requires_grad}
    return dict(sorted(found.items()))


def layout_of(parameters: dict[str, torch.nn.Parameter]) -> Layout:
    return Layout(tuple(Tensor(name, tuple(value.shape)) for name, value in parameters.items()))


def max_positions(config: Any) -> int | None:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return positions if isinstance(positions, int) else None
