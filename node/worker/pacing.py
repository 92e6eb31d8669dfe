"""Fitting a batch into the memory that there is: smaller passes, and then recomputed layers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import psutil
import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from node.memory import find_memory
from node.models.anatomy import Anatomy
from node.worker.footprint import Pace, paces, pass_bytes
from protocol.errors import LocalError
from protocol.rows import Row

T = TypeVar("T")


class Pacing:
    def __init__(self, model: Any, anatomy: Anatomy, device: torch.device) -> None:
        self._model = model
        self._anatomy = anatomy
        self._device = device
        self._ceiling_bytes = float("inf")  # The least that has proved too much.
        self._resting_bytes = _own_bytes()

    def run(self, most_tokens: int, rows: Sequence[Row], work: Callable[[Pace], T]) -> T:
        """At the quickest pace that seems to fit, and at a leaner one if it did not."""
        longest = max(row.length for row in rows)
        room_bytes = min(self.room_bytes(), self._ceiling_bytes)
        *quicker, leanest = paces(most_tokens, longest)
        for pace in [*(x for x in quicker if self._bytes(x, longest) < room_bytes), leanest]:
            try:
                with _recomputing(self._model if pace.recomputes else None):
                    return work(pace)
            except (RuntimeError, MemoryError) as error:
                if not _is_lack_of_memory(error):
                    raise
                if pace != leanest:
                    self._ceiling_bytes = self._bytes(pace, longest)
            torch.cuda.empty_cache()  # Here, where the failed pass's tensors have been let go.
        raise LocalError(f"A row of {longest:,} tokens does not fit in this device's memory.")

    def room_bytes(self) -> int:
        """What earlier passes took is still this process's, and is used again."""
        if self._device.type == "cuda":
            held = torch.cuda.memory_reserved(self._device)
            unused = held - torch.cuda.memory_allocated(self._device)
            return torch.cuda.mem_get_info(self._device)[0] + unused
        weights = sum(value.nbytes for value in self._model.parameters())
        return find_memory().free_bytes + max(0, _own_bytes() - self._resting_bytes - weights)

    def _bytes(self, pace: Pace, longest_row: int) -> int:
        width_bytes = self._model.get_input_embeddings().weight.element_size()
        # CUDA's fused attention has no float64.
        is_fused = self._model.config._attn_implementation == "sdpa" and (
            width_bytes < 8 or self._device.type == "cpu"
        )
        return pass_bytes(self._anatomy, pace, longest_row, width_bytes, fused_attention=is_fused)


def micro_batches(rows: Sequence[Row], tokens: int) -> Iterator[list[int]]:
    """Positions of rows of similar length, so that little is padding."""
    part: list[int] = []
    for at in sorted(range(len(rows)), key=lambda at: rows[at].length):
        if part and (len(part) + 1) * rows[at].length > tokens:
            yield part
            part = []
        part.append(at)
    yield part


@contextmanager
def _recomputing(model: Any) -> Iterator[None]:
    """transformers' own switch works only in training mode, which would turn dropout on."""
    modules = model.modules() if model else ()
    layers: list[Any] = [each for each in modules if isinstance(each, GradientCheckpointingLayer)]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _is_lack_of_memory(error: Exception) -> bool:
    is_named = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_named or "DefaultCPUAllocator" in str(error)


def _own_bytes() -> int:
    return psutil.Process().memory_info().rss
