"""Compiles the kernels for an instruction set, keeps the machine code on disk, and loads it."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir
from platformdirs import user_cache_path

from node.common.files import write_atomically
from node.worker.compute.exact.cpu import attention, elementwise, linear
from node.worker.compute.exact.cpu.language import Float, Routine
from node.worker.compute.exact.cpu.targets import INSTRUCTION_SETS, InstructionSet, instruction_sets
from protocol.errors import LocalError
from protocol.exact import ARITHMETIC
from protocol.hashing import content_hash, digest

_KERNELS = (
    *(linear.project_down, linear.project, linear.add_factor_gradient),
    *(elementwise.to_tiles, elementwise.round_tiles, elementwise.norm, elementwise.norm_backward),
    *(elementwise.swiglu, elementwise.swiglu_backward, elementwise.cross_entropy),
    *(elementwise.round_heads, elementwise.heads_backward),
    *(attention.attend, attention.attend_backward, attention.add_sharing_heads),
)
_HASH_BYTES = 32


class CompiledKernels:
    """The kernels' machine code, loaded in this process. A call releases the GIL."""

    def __init__(self, instruction_set: InstructionSet) -> None:
        machine = target_machine(instruction_set, llvm.get_process_triple())
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        code = _cached(
            instruction_set, lambda: machine.emit_object(build(instruction_set, machine))
        )
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._functions = {each: self._load(each) for each in _KERNELS}

    def __getitem__(self, kernel: Routine) -> Callable[..., None]:
        return self._functions[kernel]

    def _load(self, kernel: Routine) -> Callable[..., None]:
        kinds = (ctypes.c_float if kind is Float else ctypes.c_int64 for kind in kernel.kinds)
        return ctypes.CFUNCTYPE(None, *kinds)(self._engine.get_function_address(kernel.name))


@cache
def load_kernels(instruction_set: str) -> CompiledKernels:
    if instruction_set not in instruction_sets():  # Its code would end the process.
        raise LocalError(f"this processor does not have the instruction set {instruction_set}")
    return CompiledKernels(INSTRUCTION_SETS[instruction_set])


def target_machine(instruction_set: InstructionSet, triple: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = [f"+{name}" for name in instruction_set.features]
    if "vpdpwssd" in instruction_set.multiply:
        features.append("+fast-dpwssd")  # Or LLVM splits it into two instructions.
    return llvm.Target.from_triple(triple).create_target_machine(
        instruction_set.cpu, ",".join(features), opt=2, jit=True
    )


def build(instruction_set: InstructionSet, machine: Any) -> Any:
    """Emit every kernel into one LLVM module, and optimise it."""
    source = ir.Module()
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    for kernel in _KERNELS:
        kernel.define(source, instruction_set)
    module = llvm.parse_assembly(str(source))
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    # The kernels are vectorised and unrolled already.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def _cached(instruction_set: InstructionSet, compile_: Callable[[], bytes]) -> bytes:
    """Read the code that this source gave before, unless the file is damaged, or compile it."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    versions = f"{ARITHMETIC} {llvmlite.__version__} {llvm.get_process_triple()}"
    key = digest("kernels", versions.encode(), *sources).hex()[:32]
    path = user_cache_path("peertune") / "kernels" / f"{instruction_set.name}-{key}"
    with suppress(OSError):
        stored = path.read_bytes()
        if content_hash(stored[_HASH_BYTES:]) == stored[:_HASH_BYTES]:
            return stored[_HASH_BYTES:]
    code = compile_()
    with suppress(OSError):  # With no cache, each start only takes longer.
        write_atomically(path, content_hash(code) + code)
    return code
