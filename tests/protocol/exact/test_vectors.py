import numpy as np
import pytest

from protocol.exact.arithmetic import round_features, round_tokens
from protocol.exact.vectors import KNOWN_STEPS, worst_case_features, worst_case_tokens
from tests.protocol.exact.samples import reference_of


@pytest.mark.parametrize("known", KNOWN_STEPS, ids=lambda known: known.name)
def test_the_reference_gives_the_pinned_hash(known):
    assert known.answer(reference_of(known).gradient(known.rows, known.labels)) == known.expected


def test_the_worst_sums_over_features_need_all_24_bits():
    integers = round_features(worst_case_features()).integers[:, 0].astype(np.int64)
    sums = integers @ integers.T
    assert 0.99 * 2**24 < sums[sums % 2 == 1].max() <= 2**24


def test_the_worst_sums_over_tokens_need_all_24_bits():
    weights, values = worst_case_tokens()
    rounded = round_features(values)
    left = round_tokens(weights.T * rounded.scales[:, 0]).integers[:, 0].astype(np.int64)
    sums = np.abs(left @ rounded.integers[:, 0].astype(np.int64))
    assert 0.99 * 2**24 < sums[sums % 2 == 1].max() <= 2**24
