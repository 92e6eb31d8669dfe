"""What Triton's compiler makes of the CUDA back end. It needs no GPU to compile for one."""

import re
import sys
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

if sys.platform != "linux":
    pytest.skip("Triton is built only for Linux", allow_module_level=True)

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from node.worker.compute.exact.cuda import attention, heads, loss, products, tokenwise
from node.worker.compute.exact.cuda.kernels import TritonKernels
from node.worker.compute.exact.cuda.launch import EXACT_OPTIONS, Launcher, pipeline_stages
from node.worker.compute.exact.model import ExactModel
from node.worker.memory_estimate import MicroBatchPlan
from protocol.exact.vectors import KNOWN_STEPS, KnownStep

pytestmark = pytest.mark.full

# The most that one program may use on an A100, an RTX 3090 or 4090, and an H100.
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
WITH_PRODUCTS = {
    *("project", "project_down", "add_factor_gradient"),
    *("attend", "query_gradients", "key_gradients"),
}
# Without `.rn`, ptxas may fuse an addition with a multiplication.
EXACT_INSTRUCTION = re.compile(
    r"""(add|sub|mul|div|rcp|sqrt)\.rn\.f32
    | (abs|neg|min|max|mov|selp|setp\.[a-z]+)\.f32
    | (ld|st)\.[\w.:]+
    | cvt\.rn\.f16(x2)?\.f32 | cvt\.rzi\.s64\.f32
    | mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.f16\.f16\.f32
    | wgmma\.mma_async\.sync\.aligned\.m64n\d+k16\.f32\.f16\.f16""",
    re.VERBOSE,
)


@pytest.fixture(scope="module", autouse=True)
def compiler_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        # These save time, and change no instruction of the PTX.
        monkeypatch.setenv("DISABLE_PTXAS_OPT", "1")
        monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
        yield


class RecordingLauncher(Launcher):
    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.launches = []

    def run(self, kernel, grid, arguments, options):
        self.launches.append((kernel, arguments, options))


def launches_of(steps):
    """Run whole passes that compute nothing, and list what they would launch."""
    launcher = RecordingLauncher()
    for step in steps:
        model = ExactModel(step.architecture, step, TritonKernels(torch.device("cpu"), launcher))
        model.set_adapter(step.layout, step.adapter(), 2)
        with np.errstate(all="ignore"):
            model.gradient(step.rows, step.labels, MicroBatchPlan(4096))
            model.row_losses(step.rows, MicroBatchPlan(4096))
    return launcher.launches


def compiled(launch, capability):
    """Compile a launch just as Triton would on such a GPU."""
    kernel, arguments, options = launch
    gpu = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    options = options | {"num_stages": pipeline_stages(SHARED_BYTES[capability])}
    with patch.object(sys.modules["triton.runtime.jit"], "driver", SimpleNamespace(active=gpu)):
        return kernel.warmup(*arguments, grid=(1,), **options)


@cache
def programs(capability):
    """Give each program that the start-up test compiles, with one of its launches."""
    return {compiled(each, capability): each for each in launches_of(KNOWN_STEPS)}


def float_instructions(program):
    names = re.findall(r"^[\s{]*(?:@!?%?\w+\s+)?([a-z]\w*\.[\w.:]+)", program.asm["ptx"], re.M)
    return {name for name in names if re.search(r"\.(b?f16|t?f32|f64)", name)}


def faults(program):
    """List what could make a program's bits differ from the reference's."""
    found = {x for x in float_instructions(program) if not EXACT_INSTRUCTION.fullmatch(x)}
    code = program.asm["ttgir"]
    zeros = re.findall(r"(%\w+) = arith\.constant dense<0\.0+e\+00>", code)
    starts = re.findall(r"= (?:tt\.dot|ttng\.warp_group_dot) \S+ \S+ (%[\w#]+)", code)
    assert bool(starts) == ("mma" in " ".join(float_instructions(program)))
    if set(starts) - set(zeros):
        found.add("a product that does not start from zero")
    reductions = re.findall(r'"tt\.reduce".*?axis = (\d)(.*?)\}\) : \(tensor<([\dx]+)', code, re.S)
    assert len(reductions) == code.count("tt.reduce.return")
    if any(
        "addf" in body and shape.split("x")[int(axis)] != "2" for axis, body, shape in reductions
    ):
        found.add("a sum of more than two floats")
    return found


@pytest.mark.parametrize("capability", [80, 90])
def test_no_program_could_change_a_bit(capability):
    assert {(each.name, fault) for each in programs(capability) for fault in faults(each)} == set()


@pytest.mark.parametrize("capability", [80, 90])
def test_products_run_on_tensor_cores_with_float32_sums(capability):
    for program in programs(capability):
        used = {name.split(".")[0] for name in float_instructions(program) if "mma" in name}
        # Hopper's own instruction takes 64 rows, and a factor's gradient has 16.
        is_wide = capability == 90 and program.name != "add_factor_gradient"
        expected = {"wgmma" if is_wide else "mma"} if program.name in WITH_PRODUCTS else set()
        assert used == expected, program.name


@pytest.mark.parametrize("capability", [80, 90])
def test_every_program_fits_in_shared_memory(capability):
    assert max(each.metadata.shared for each in programs(capability)) <= SHARED_BYTES[capability]


def test_the_largest_programs_fit_on_a_desktop_gpu_with_fewer_stages():
    by_size = sorted(programs(80), key=lambda each: each.metadata.shared)
    largest = {x.name: programs(80)[x] for x in by_size if x.metadata.shared > SHARED_BYTES[86]}
    assert max(compiled(x, 86).metadata.shared for x in largest.values()) <= SHARED_BYTES[86]


def test_the_start_up_test_runs_every_kernel():
    modules = attention, heads, loss, products, tokenwise
    # Only kernels have sizes that they are not specialised on.
    found = [getattr(each, name) for each in modules for name in dir(each)]
    kernels = {x.__name__ for x in found if getattr(x, "do_not_specialize", None)}
    assert kernels == {each.name for each in programs(80)}


@pytest.mark.parametrize(
    ("family", "heads", "key_heads", "head_width", "rank", "lengths"),
    [
        ("llama", 9, 3, 64, 16, (513, 100)),
        ("qwen2", 2, 2, 128, 64, (2,)),
        ("qwen3", 4, 1, 128, 8, (17, 33)),
        ("mistral", 2, 1, 96, 512, (65,)),
    ],
)
def test_other_models_run_only_the_programs_that_the_start_up_test_has_proved(
    family, heads, key_heads, head_width, rank, lengths
):
    config = {
        "model_type": family,
        "vocab_size": 1024,
        "hidden_size": heads * head_width,
        "intermediate_size": 768,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_width,
    }
    launches = launches_of([KnownStep(family, config, rank, lengths, expected="")])
    assert {compiled(each, 80) for each in launches} <= programs(80).keys()


def test_fusion_is_caught():
    kernel, arguments, options = next(x for x in programs(80).values() if x[0] is tokenwise.swiglu)
    fused = compiled((kernel, arguments, options | {"enable_fp_fusion": True}), 80)
    assert {"fma.rn.f32", "mul.f32"} <= faults(fused)


@triton.jit
def careless(values, halves):
    places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tile, half = tl.load(values + places), tl.load(halves + places)
    tile = tl.sqrt(tile + tl.dot(half, half)) / tl.sum(tile, 1)[:, None]
    tl.store(values + places, tile)


@pytest.mark.parametrize("capability", [80, 90])
def test_tritons_plain_operations_are_caught(capability):
    arguments = torch.zeros(1), torch.zeros(1, dtype=torch.float16)
    found = faults(compiled((careless, arguments, EXACT_OPTIONS), capability))
    assert found == {
        *("div.full.f32", "sqrt.approx.f32"),
        *("a product that does not start from zero", "a sum of more than two floats"),
    }
