"""The CPU kernels' machine code, for this processor and for others, and its cache."""

import re

import pytest

from node.worker.compute.exact.cpu import compiler
from node.worker.compute.exact.cpu.targets import INSTRUCTION_SETS, instruction_sets
from protocol.errors import LocalError

MULTIPLIES = {
    "amx": r"tdpbssd",
    "avx512-vnni": r"vpdpwssd\s.*zmm",
    "avx512": r"vpmaddwd\s.*zmm",
    "avx2-vnni": r"\{vex\}\s+vpdpwssd\s.*ymm",
    "avx2": r"vpmaddwd\s.*ymm",
    "sse4": r"\spmaddwd\s",
    "neon": r"smlal2?\s",
}
FUSED_OR_APPROXIMATE = r"\s(vfn?m(add|sub)|v?rcp|v?rsqrt|fml[as]|fn?m(add|sub)|frecp|frsqrt)\w*\s"


@pytest.mark.full
@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_it_multiplies_integer_vectors_and_fuses_no_floats(name):
    instruction_set = INSTRUCTION_SETS[name]
    machine = compiler.target_machine(instruction_set, f"{instruction_set.machine}-linux-gnu")
    assembly = machine.emit_assembly(compiler.build(instruction_set, machine))
    assert re.search(MULTIPLIES[name], assembly)
    assert re.search(FUSED_OR_APPROXIMATE, assembly) is None


def test_an_instruction_set_that_this_processor_lacks_is_refused():
    foreign = next(name for name in INSTRUCTION_SETS if name not in instruction_sets())
    with pytest.raises(LocalError, match=f"does not have the instruction set {foreign}"):
        compiler.load_kernels(foreign)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "user_cache_path", lambda name: tmp_path / name)
    return tmp_path / "peertune"


def cached(name, code):
    return compiler._cached(INSTRUCTION_SETS[name], lambda: code)


def test_code_is_compiled_once_for_each_instruction_set(cache):
    assert [cached("avx2", b"first"), cached("avx2", b"second")] == [b"first", b"first"]
    assert cached("neon", b"third") == b"third"


@pytest.mark.parametrize("damage", [lambda x: x[:-1], lambda x: b"", lambda x: x[:-1] + b"?"])
def test_a_damaged_file_is_compiled_again(cache, damage):
    cached("avx2", b"first")
    (path,) = (cache / "kernels").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [cached("avx2", b"second"), cached("avx2", b"third")] == [b"second", b"second"]


def test_a_cache_that_cannot_be_written_costs_only_time(cache):
    cache.write_text("a file, where a folder should be")
    assert [cached("avx2", b"first"), cached("avx2", b"second")] == [b"first", b"second"]
