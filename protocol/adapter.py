"""A LoRA adapter as one flat float32 vector, and reading and writing its safetensors file."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from protocol.codec import Count, Record, encode, printable
from protocol.errors import PeerError
from protocol.hashing import HashStream, digest

Vector = NDArray[np.float32]


class MalformedAdapterError(PeerError):
    """An adapter file that does not hold exactly the task's tensors, as finite float32."""


class Tensor(Record, frozen=True):
    """The name and shape of one of an adapter's tensors."""

    name: str
    shape: tuple[Count, ...]


class Layout(Record, frozen=True):
    """The adapter's tensors under the names that PEFT saves them by, in name order."""

    tensors: tuple[Tensor, ...]

    @property
    def hash(self) -> bytes:
        return digest("layout", encode(self))

    @property
    def size(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors)

    def spans(self) -> Iterator[tuple[Tensor, slice]]:
        """Yield each tensor with its slice of the flat vector."""
        start = 0
        for tensor in self.tensors:
            end = start + math.prod(tensor.shape)
            yield tensor, slice(start, end)
            start = end


def initial_weights(layout: Layout, seed: int) -> Vector:
    """Draw a new adapter as PEFT does by default, A uniform and B zero, but from a hash stream."""
    weights = np.zeros(layout.size, np.float32)
    for tensor, span in layout.spans():
        if ".lora_A." in tensor.name:
            stream = HashStream("initial weights", seed, tensor.name.encode())
            bound = np.float32(1 / math.sqrt(tensor.shape[1]))
            weights[span] = stream.uniform(span.stop - span.start) * bound
    return weights


def max_adapter_bytes(parameters: int) -> int:
    return 4 * parameters + 2**20


def write_adapter(layout: Layout, weights: Vector) -> bytes:
    tensors = {tensor.name: weights[span].reshape(tensor.shape) for tensor, span in layout.spans()}
    return safetensors.numpy.save(tensors, metadata={"format": "pt"})


def read_adapter(layout: Layout, data: bytes) -> Vector:
    """Return the weights in `data`, if it holds exactly the layout's tensors, as finite float32."""
    if len(data) > max_adapter_bytes(layout.size):
        raise MalformedAdapterError(f"the file is too large: {len(data):,} bytes")
    found = _tensors_in(data)
    weights = np.empty(layout.size, np.float32)
    for tensor, span in layout.spans():
        entry = found.pop(tensor.name, None)
        if entry is None:
            raise MalformedAdapterError(f"{tensor.name} is missing")
        if entry["dtype"] != "F32":
            raise MalformedAdapterError(f"{tensor.name} is {entry['dtype']}, expected F32")
        if tuple(entry["shape"]) != tensor.shape:
            raise MalformedAdapterError(
                f"{tensor.name} has shape {tuple(entry['shape'][:4])}, expected {tensor.shape}"
            )
        weights[span] = np.frombuffer(entry["data"], "<f4")
        if not np.isfinite(weights[span]).all():
            raise MalformedAdapterError(f"{tensor.name} has values that are not finite")
    if found:
        raise MalformedAdapterError(f"{min(found)[:120]!r} is not one of the adapter's tensors")
    return weights


def layout_in(data: bytes, layout_hash: bytes) -> Layout:
    """Read the layout from an adapter file, and check it against `layout_hash`.

    A task names its layout only by hash, and not every reader has the model at hand.
    """
    found = sorted(_tensors_in(data).items())
    layout = Layout(tuple(Tensor(name, tuple(entry["shape"])) for name, entry in found))
    are_matrices = all(len(x.shape) == 2 and all(x.shape) for x in layout.tensors)
    if layout.hash != layout_hash or not are_matrices:
        raise MalformedAdapterError("its tensors are not those of the task")
    return layout


def _tensors_in(data: bytes) -> dict[str, Any]:
    try:
        return dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise MalformedAdapterError(f"not a safetensors file: {printable(error)}") from error
