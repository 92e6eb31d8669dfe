"""Reads a base model's config and tensors straight from its files, for the exact back ends."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from node.models.dimensions import tensor_shapes
from node.models.layout import CONFIG, file_names, loaded_files, read_json
from node.worker.compute.exact.kernels import Indices
from protocol.exact.architecture import EMBEDDINGS, NotCoveredError, read_architecture
from protocol.exact.arithmetic import Floats

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # float32 holds each of them exactly.


class BaseFiles:
    """The `BaseWeights` in a model's folder. Only the input embeddings stay mapped."""

    def __init__(self, folder: Path) -> None:
        self.architecture = read_architecture(read_json(folder / CONFIG), tensor_shapes(folder))
        self._paths: dict[str, Path] = {}
        for name in loaded_files(folder, file_names(folder)):
            if name.endswith(".safetensors"):
                file: Any = safe_open(folder / name, framework="pt")
                self._paths |= dict.fromkeys(file.keys(), folder / name)
        self._embeddings = self._stored(EMBEDDINGS)

    def tensor(self, name: str) -> Floats:
        return self._stored(name).to(torch.float32, copy=True).numpy()

    def embeddings(self, tokens: Indices) -> Floats:
        return self._embeddings[torch.from_numpy(tokens)].float().numpy()

    def _stored(self, name: str) -> torch.Tensor:
        file: Any = safe_open(self._paths[name], framework="pt")
        stored: torch.Tensor = file.get_tensor(name)
        if stored.dtype not in _DTYPES:
            raise NotCoveredError(f"its {name} is not in float32, bfloat16 or float16")
        return stored
