"""Fits a batch into the available memory, with smaller passes and then with recomputed layers."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import psutil
import torch

from node.common.memory import find_memory
from node.worker.memory_estimate import MicroBatchPlan, micro_batch_plans
from protocol.errors import LocalError
from protocol.rows import Row

T = TypeVar("T")


class PassEstimator(Protocol):
    """What `MicroBatcher` needs to know of the code that runs the passes."""

    def pass_bytes(self, plan: MicroBatchPlan, longest_row: int) -> int:
        """Estimate the peak memory that a gradient needs beyond the weights."""

    def parallel_passes(self, rows: Sequence[Row]) -> int:
        """Count the passes that it would run side by side. They share a plan's tokens."""


class MicroBatcher:
    """Runs a batch in passes that fit the device's memory, and remembers a size that did not."""

    def __init__(self, device: torch.device, mapped_bytes: Callable[[], int]) -> None:
        """`mapped_bytes` measures the weights that become resident only once a pass reads them."""
        self.forced_plan: MicroBatchPlan | None = None  # Used whatever the memory, if it is set.
        self.max_pass_tokens = 512 if device.type == "cpu" else 4096
        self.sharing_processes = 1  # How many draw on the same free memory at once.
        self._mapped_bytes = mapped_bytes
        self._device = device
        self._ceiling_bytes = float("inf")  # The least that has proved too much.
        self._idle_bytes = _resident_bytes()

    def run(
        self, backend: PassEstimator, rows: Sequence[Row], work: Callable[[MicroBatchPlan], T]
    ) -> T:
        """Call `work` with the fastest plan that seems to fit, then with smaller ones if not."""
        if self.forced_plan:
            return work(self.forced_plan)
        longest = max(row.length for row in rows)
        room_bytes = min(self.available_bytes(), self._ceiling_bytes)
        max_tokens = self.max_pass_tokens * backend.parallel_passes(rows)
        *faster, smallest = micro_batch_plans(max_tokens, longest)
        fitting = [plan for plan in faster if backend.pass_bytes(plan, longest) < room_bytes]
        for plan in [*fitting, smallest]:
            try:
                return work(plan)
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
                if plan != smallest:
                    self._ceiling_bytes = backend.pass_bytes(plan, longest)
            torch.cuda.empty_cache()  # Here, where the failed pass's tensors have been let go.
        raise LocalError(f"A row of {longest:,} tokens does not fit in this device's memory.")

    def available_bytes(self) -> int:
        """Measure the memory free for a pass, counting what earlier passes left allocated."""
        if self._device.type == "cuda":
            held = torch.cuda.memory_reserved(self._device)
            unused = held - torch.cuda.memory_allocated(self._device)
            return torch.cuda.mem_get_info(self._device)[0] + unused
        free_bytes = find_memory().free_bytes // self.sharing_processes
        return free_bytes + max(0, _resident_bytes() - self._idle_bytes - self._mapped_bytes())


def _is_out_of_memory(error: Exception) -> bool:
    is_named = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_named or "DefaultCPUAllocator" in str(error)


def _resident_bytes() -> int:
    return psutil.Process().memory_info().rss
