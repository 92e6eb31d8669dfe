"""Whether this machine has the memory, disk and time for a task or a pool, before it commits."""

import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from node.common.config import NodeConfig, available_cores
from node.common.memory import find_memory
from node.models.dimensions import ModelDimensions
from node.worker.memory_estimate import min_exact_worker_bytes, min_trainer_bytes, min_worker_bytes
from node.worker.messages import Device
from protocol import pay
from protocol.log_encoding import entry_width
from protocol.model import ModelPin
from protocol.rules import Tariff
from protocol.task import Precision, Spec
from protocol.versions import AnyRules

SPARE_DISK_BYTES = 200 * 10**6  # So that the database can always record a vote.
DISK_LEFT_BY_MODELS_BYTES = 5 * 10**9  # Anyone can ask for one, at no cost.
_SHARE_OF_PEAK = 0.5  # What training makes of a device's speed at bare matrix products.
_PORTABLE_SLOWDOWN = 4  # Of that exact back end beside float32, rounded up. The others keep up.
# A seat is taken before its tasks are known, so it is judged by a large one of the default recipe.
_USUAL_RANK, _USUAL_LONGEST_ROW, _USUAL_CHECKED_STEPS, _USUAL_CHECKED_TOKENS = 16, 1024, 60, 135_000


@dataclass(frozen=True)
class Requirements:
    """What some work takes of a machine."""

    memory_bytes: int = 0
    disk_bytes: int = 0
    seconds: float = 0


class Capacity:
    """This machine's memory, disk and speed. Each `why_not` gives what is short, or None."""

    def __init__(self, config: NodeConfig, gpu: Device | None = None) -> None:
        self._home = config.home
        self._gpu = gpu
        self._sharing_memory = 1 if gpu else config.local_devices
        self._flops = gpu.flops if gpu else min(config.threads, available_cores()) * core_flops()
        self._bfloat16_slowdown = 1 if gpu else _bfloat16_slowdown()

    def why_not_fetch(self, pin: ModelPin, cache: Path) -> str | None:
        need = Requirements(pin.size_bytes, pin.size_bytes + DISK_LEFT_BY_MODELS_BYTES)
        return self._shortage(need, self._all_memory(), cache, 0)

    def why_not_train(
        self,
        spec: Spec,
        dimensions: ModelDimensions,
        disk_bytes: int,
        by_s: int,
        exact_backend: str | None = None,
    ) -> str | None:
        precision = spec.recipe.precision
        memory_bytes = self._sharing_memory * min_trainer_bytes(spec, dimensions)
        seconds = self._seconds(pay.max_training_work(spec), exact_backend)
        if precision == Precision.BFLOAT16:
            seconds *= self._bfloat16_slowdown
        need = Requirements(memory_bytes, disk_bytes, seconds)
        return self._shortage(need, self._memory_now(), self._home, by_s)

    def why_not_verify(
        self,
        dimensions: ModelDimensions,
        tariff: Tariff,
        rules: AnyRules,
        exact_backend: str | None = None,
    ) -> str | None:
        """Judge a seat in the model's ordinary pool, or with `exact_backend` in its exact pool."""
        precision = Precision.EXACT if exact_backend else Precision.FLOAT32
        adapter = dimensions.adapter_parameters(_USUAL_RANK)
        longest_row = min(_USUAL_LONGEST_ROW, dimensions.positions)
        work = _USUAL_CHECKED_TOKENS * (dimensions.parameters + adapter)
        if exact_backend:
            memory_bytes = min_exact_worker_bytes(dimensions, adapter, longest_row)
        else:
            memory_bytes = min_worker_bytes(dimensions, adapter, longest_row, 4, checking=True)
        need = Requirements(
            memory_bytes=memory_bytes,
            disk_bytes=_USUAL_CHECKED_STEPS * 2 * entry_width(precision) * adapter,
            seconds=self._seconds(work, exact_backend),
        )
        # The first half of the time is for the evidence to arrive.
        by_s = pay.time_to_check_s(tariff, rules, work, need.disk_bytes) // 2
        return self._shortage(need, self._all_memory(), self._home, by_s)

    def _seconds(self, work: int, exact_backend: str | None) -> float:
        slowdown = _PORTABLE_SLOWDOWN if exact_backend == "portable" else 1
        return slowdown * pay.FLOPS_PER_WORK * work / (_SHARE_OF_PEAK * self._flops)

    def _all_memory(self) -> int:
        return (self._gpu and self._gpu.memory_bytes) or find_memory().total_bytes

    def _memory_now(self) -> int:
        """The free memory, and what a worker still holds from its last task."""
        if self._gpu:
            return self._all_memory()
        held = 0
        for worker in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                held += worker.memory_info().rss
        memory = find_memory()
        return min(memory.total_bytes, memory.free_bytes + held)

    @staticmethod
    def _shortage(need: Requirements, memory_bytes: int, folder: Path, by_s: int) -> str | None:
        existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        disk_bytes = shutil.disk_usage(existing).free
        for needed, had, what in (
            (need.memory_bytes, memory_bytes, "memory"),
            (need.disk_bytes + SPARE_DISK_BYTES, disk_bytes, f"free disk at {folder}"),
        ):
            if needed > had:
                return f"it needs {needed / 1e9:,.1f} GB of {what}, and there is {had / 1e9:,.1f}"
        if need.seconds > by_s:
            return f"it would take about {need.seconds:,.0f} s here, and {by_s:,} are allowed"
        return None


def core_flops() -> float:
    """One core's speed, by processor time, so that a busy moment changes it little."""
    size, count, best_s = 64, 200, float("inf")  # Too small to be threaded.
    factors, products = np.ones((2, count, size, size), np.float32)
    for _ in range(5):
        started = time.thread_time()
        np.matmul(factors, factors[0], out=products)
        best_s = min(best_s, time.thread_time() - started)
    return 2 * size**3 * count / max(best_s, 1e-6)


def _bfloat16_slowdown() -> int:
    """How many times slower bfloat16 is than float32, as measured for each instruction set."""
    features = ""
    with suppress(OSError):
        features = Path("/proc/cpuinfo").read_text()
    return 1 if "bf16" in features else 2 if "avx512f" in features else 20
