"""Proves on known answers that a set of kernels computes the exact arithmetic on this machine."""

import numpy as np

from node.worker.compute.exact.kernels import Kernels, LinearMap
from node.worker.compute.exact.model import ExactModel
from node.worker.memory_estimate import MicroBatchPlan
from protocol.exact.arithmetic import LOG2_E, exp, round_features, total, weighted_sum
from protocol.exact.step import gradient_units
from protocol.exact.vectors import (
    ADAPTER_SCALE,
    KNOWN_STEPS,
    KnownStep,
    worst_case_features,
    worst_case_tokens,
)

_ONE_PASS = MicroBatchPlan(4096)


def find_fault(kernels: Kernels) -> str | None:
    """Name the first known answer that the kernels get wrong, if there is one."""
    if not _keeps_denormals(kernels):
        return "it flushes denormal numbers to zero"
    if not _sums_features_exactly(kernels):
        return "its matrix products are not exact on worst-case sums over features"
    if not _sums_tokens_exactly(kernels):
        return "its matrix products are not exact on worst-case sums over tokens"
    if not _breaks_ties_to_even(kernels):
        return "its exponential is not exact"
    for known in KNOWN_STEPS:
        if answer_of(kernels, known) != known.expected:
            return f'it gives other bits than the test vector "{known.name}"'
    return None


def answer_of(kernels: Kernels, known: KnownStep, plan: MicroBatchPlan = _ONE_PASS) -> str:
    model = ExactModel(known.architecture, known, kernels)
    model.set_adapter(known.layout, known.adapter(), ADAPTER_SCALE)
    return known.answer(model.gradient(known.rows, known.labels, plan, witness=True))


def _keeps_denormals(kernels: Kernels) -> bool:
    # 2^-149, made from its bits: this very process may be the one that flushes.
    smallest = np.ones(16, np.uint32).view(np.float32)
    inputs = kernels.activations(np.full((16, 16), 2048, np.float32) * np.eye(16, dtype=np.float32))
    rounded = kernels.round(inputs, kernels.upload(np.ones(16, np.float32)))
    linear = LinearMap(kernels.matrix(np.eye(16, dtype=np.int16)), False, kernels.upload(smallest))
    found = kernels.to_host(kernels.project(rounded, linear, None)[0])
    return bool((np.diagonal(found).view(np.uint32) == 2048).all())


def _sums_features_exactly(kernels: Kernels) -> bool:
    values = worst_case_features()
    expected = round_features(values)
    integers = expected.integers[:, 0].astype(np.int64)
    sums = (integers @ integers.T).astype(np.float32)
    ones = kernels.upload(np.ones(values.shape[1], np.float32))
    rounded = kernels.round(kernels.activations(values), ones)
    for is_backward, matrix in ((False, integers), (True, integers.T)):
        frozen = kernels.matrix(np.ascontiguousarray(matrix, np.int16))
        linear = LinearMap(frozen, is_backward, ones[: len(values)])
        found = kernels.to_host(kernels.project(rounded, linear, None)[0])
        if not np.array_equal(found, sums * expected.scales):
            return False
    return True


def _sums_tokens_exactly(kernels: Kernels) -> bool:
    weights, values = worst_case_tokens()
    units, (tokens, width) = np.float32(2.0**24), values.shape
    expected = gradient_units(weighted_sum(weights.T, round_features(values)), units)
    ones, found = kernels.upload(np.ones(width, np.float32)), kernels.zeros(expected.size)
    kernels.add_factor_gradient(
        found.reshape(expected.shape),
        kernels.activations(weights),
        kernels.round(kernels.activations(values), ones),
        ones,
        units,
        kernels.packing([0], [tokens]),
        transposed=False,
    )
    return np.array_equal(kernels.download(found), expected.ravel())


def _breaks_ties_to_even(kernels: Kernels) -> bool:
    """Try exponents that lie half-way between two whole numbers, which no test vector meets."""
    logits = np.zeros((16, 8), np.float32)
    logits[:, 1:] = -(np.arange(16, dtype=np.float32)[:, None] + 0.5) / LOG2_E
    found = kernels.cross_entropy(kernels.activations(logits), np.zeros(16, np.int64), None)[0]
    return np.array_equal(found, total(exp(logits))[:, 0])
