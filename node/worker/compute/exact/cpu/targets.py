"""The instruction sets that the kernels can be built for, and which of them this processor has."""

import ctypes
import platform
from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class InstructionSet:
    """A family of processors, and how a product's inner loop fills its registers."""

    name: str
    machine: str
    cpu: str  # LLVM's name for the oldest that has the features.
    features: tuple[str, ...]
    multiply: str  # The intrinsic that multiplies 16-bit integers.
    lanes: int  # 32-bit lanes in a register.
    tiles: int  # The inner loop sums so many tiles of tokens,
    outputs: int  # for so many outputs.
    winograd: bool = False  # For frozen weights. It needs 8 lanes.

    @property
    def has_amx(self) -> bool:
        return "amx-int8" in self.features


_AVX2 = ("avx2", "bmi2", "fma")
_AVX512 = ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_AMX = ("amx-tile", "amx-int8")
_X86 = "x86_64"
# From the fastest.
INSTRUCTION_SETS = {
    each.name: each
    for each in (
        InstructionSet(
            "amx", _X86, "x86-64-v4", (*_AVX512, "avx512vnni", "avx512vbmi", *_AMX),
            "llvm.x86.avx512.vpdpwssd.512", lanes=16, tiles=3, outputs=8,
        ),
        InstructionSet(
            "avx512-vnni", _X86, "x86-64-v4", (*_AVX512, "avx512vnni"),
            "llvm.x86.avx512.vpdpwssd.512", lanes=16, tiles=3, outputs=8,
        ),
        InstructionSet(
            "avx512", _X86, "x86-64-v4", _AVX512,
            "llvm.x86.avx512.pmaddw.d.512", lanes=16, tiles=3, outputs=8,
        ),
        InstructionSet(
            "avx2-vnni", _X86, "x86-64-v3", (*_AVX2, "avxvnni"),
            "llvm.x86.avx512.vpdpwssd.256", lanes=8, tiles=1, outputs=4,
        ),
        InstructionSet(
            "avx2", _X86, "x86-64-v3", _AVX2,
            "llvm.x86.avx2.pmadd.wd", lanes=8, tiles=1, outputs=4, winograd=True,
        ),
        InstructionSet(
            "sse4", _X86, "x86-64-v2", ("sse4.2",),
            "llvm.x86.sse2.pmadd.wd", lanes=4, tiles=1, outputs=2,
        ),
        InstructionSet(
            "neon", "aarch64", "generic", (),
            "llvm.aarch64.neon.smull.v4i32", lanes=4, tiles=1, outputs=4,
        ),
    )
}  # fmt: skip
_MACHINES = {"amd64": _X86, "arm64": "aarch64"}


def instruction_sets() -> list[str]:
    """Name the instruction sets that this processor has, from the fastest."""
    machine = platform.machine().lower()
    return [
        each.name
        for each in INSTRUCTION_SETS.values()
        if each.machine == _MACHINES.get(machine, machine)
        and all(llvm.get_host_cpu_features().get(name) for name in each.features)
        and (not each.has_amx or _request_amx())
    ]


def _request_amx() -> bool:
    """Ask Linux to let this process use the matrix unit's registers."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    is_linux = platform.system() == "Linux"
    return is_linux and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0
