"""Whether exact arithmetic covers a model and an adapter, found without loading the model."""

from dataclasses import dataclass
from pathlib import Path

from node.models.dimensions import tensor_headers
from node.models.layout import CONFIG, read_json
from protocol.errors import PeerError
from protocol.exact.architecture import Architecture, NotCoveredError, read_architecture
from protocol.task import Spec

_DTYPES = ("F32", "BF16", "F16")  # float32 holds each of them exactly.


@dataclass(frozen=True)
class ExactCoverage:
    """A model's architecture if exact arithmetic covers it, or else a clause that says why not."""

    architecture: Architecture | None = None
    why_not_model: str | None = None

    def why_not(self, spec: Spec) -> str | None:
        """Say why the task's model, or its adapter, is not covered."""
        if self.architecture is None:
            return f"exact arithmetic does not cover the model: {self.why_not_model}"
        try:
            layout = self.architecture.adapter_layout(spec.recipe.rank, spec.recipe.target_modules)
        except PeerError as error:
            return f"exact arithmetic does not cover the adapter: {error}"
        if layout.hash != spec.layout_hash:
            return "exact arithmetic does not cover the adapter: it has other tensors than usual"
        return None


def read_exact_coverage(folder: Path) -> ExactCoverage:
    headers = tensor_headers(folder)
    shapes = {name: header.shape for name, header in headers.items()}
    try:
        architecture = read_architecture(read_json(folder / CONFIG), shapes)
    except NotCoveredError as error:
        return ExactCoverage(why_not_model=str(error))
    for name in architecture.tensor_shapes():
        if headers[name].dtype not in _DTYPES:
            return ExactCoverage(why_not_model=f"its {name} is not in float32, bfloat16 or float16")
    return ExactCoverage(architecture)
