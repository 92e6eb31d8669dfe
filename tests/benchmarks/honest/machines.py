"""Stand-ins for different hardware. Torch picks its kernels once, so each set is a process."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

KERNELS = {
    "native": {},
    "avx2": {"ATEN_CPU_CAPABILITY": "avx2", "MKL_CBWR": "AVX2"},
    # Without AVX-512, bfloat16 products leave oneDNN for torch's own loops, ten times slower.
    "avx2 only": {
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_CBWR": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
    },
    # oneDNN stays, but emulates the bfloat16 instructions.
    "scalar": {
        "ATEN_CPU_CAPABILITY": "default",
        "MKL_CBWR": "COMPATIBLE",
        "ONEDNN_MAX_CPU_ISA": "AVX512_CORE",
    },
}
_SHARED_CORES = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Machine:
    kernels: str  # One of `KERNELS`, or "cuda".
    threads: int
    attention: str
    micro_batch_tokens: int
    exact_backend: str | None = None


class Processes(ExitStack):
    def __init__(self):
        super().__init__()
        self._started = {}

    def run(self, machine, function, *arguments):
        """`function(machine, *arguments)`, on that machine's kernels."""
        if machine.kernels not in self._started:
            process = ProcessPoolExecutor(
                max_workers=1,
                mp_context=multiprocessing.get_context("spawn"),
                initializer=_set_environment,
                initargs=(_SHARED_CORES | KERNELS.get(machine.kernels, {}),),
            )
            self._started[machine.kernels] = self.enter_context(process)
        return self._started[machine.kernels].submit(function, machine, *arguments).result()


def _set_environment(variables):
    """Runs before the process imports torch, which this module therefore must not."""
    os.environ.update(variables)
