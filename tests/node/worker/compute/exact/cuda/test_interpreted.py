"""The CUDA back end's bits, in Triton's interpreter."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import pytest
import torch

from node.worker.compute.exact.portable import PortableKernels
from protocol.exact.vectors import KNOWN_STEPS
from tests.node.worker.compute.exact.cuda import interpreter
from tests.node.worker.compute.exact.cuda.cases import CASES, assert_equal

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built only for Linux")
QUICK_VECTORS = {"qwen3", "overflow"}


@pytest.fixture(scope="module")
def interpreted():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, interpreter.start) as pool:
        with patch.dict(os.environ, interpreter.ENVIRONMENT):
            pool.submit(int).result()  # The first call starts the process.
        yield lambda *call: pool.submit(*call).result()


def test_the_worst_case_sums_and_the_quick_test_vectors_come_out_right(interpreted):
    assert {each.name for each in KNOWN_STEPS} > QUICK_VECTORS
    assert interpreted(interpreter.find_fault, QUICK_VECTORS) is None


@pytest.mark.full
def test_the_other_test_vectors_come_out_right(interpreted):
    others = {each.name for each in KNOWN_STEPS} - QUICK_VECTORS
    assert interpreted(interpreter.find_fault, others) is None


@pytest.mark.parametrize("case", CASES)
def test_other_shapes_give_the_portable_back_ends_bits(interpreted, case):
    assert_equal(interpreted(interpreter.run, case), case(PortableKernels(torch.device("cpu"))))


def test_a_read_beyond_an_argument_is_caught(interpreted):
    with pytest.raises(Exception, match="outside every argument"):
        interpreted(interpreter.round_with_too_few_scales)
