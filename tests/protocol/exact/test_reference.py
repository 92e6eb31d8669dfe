"""Properties of the reference that an audit, and every faster back end, rely on."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from protocol.exact.arithmetic import round_features
from protocol.exact.reference import ReferenceModel, attend
from protocol.exact.step import finish_step
from protocol.exact.vectors import ADAPTER_SCALE, KNOWN_STEPS
from tests.protocol.exact.samples import NAN_BITS, from_bits, normal, reference_of, row_of

KNOWN = {known.name: known for known in KNOWN_STEPS}


@pytest.mark.parametrize("name", ["qwen2", "overflow"])
def test_a_rows_result_depends_on_no_other_row(name):
    known = KNOWN[name]
    model, rows = reference_of(known), known.rows
    together = model.gradient(rows, known.labels)
    alone = [model.gradient([row], known.labels) for row in reversed(rows)][::-1]
    assert np.array_equal(sum(each.gradient for each in alone), together.gradient)
    assert [each.witnesses[0] for each in alone] == list(together.witnesses.values())
    assert [each.loss for each in alone] == model.row_losses(rows)
    assert sum(each.loss for each in alone) == together.loss
    assert np.array_equal(model.gradient(rows[::-1], known.labels).gradient, together.gradient)


@pytest.mark.parametrize("name", ["qwen2", "overflow"])
def test_a_tokens_loss_does_not_depend_on_later_tokens(name):
    # In "overflow", the even tokens have NaN or infinite embeddings. Here they all come last.
    tokens = np.random.default_rng(0).integers(7, size=140) * 2 + (np.arange(140) < 130)
    positions = [1, 30, 64, 65, 129, 139]
    model = reference_of(KNOWN[name])
    each_as_the_last = model.row_losses([row_of(tokens[: at + 1], [at]) for at in positions])
    assert model.row_losses([row_of(tokens, positions)]) == [sum(each_as_the_last)]


def test_one_changed_token_changes_the_witness_and_the_gradient():
    model = reference_of(KNOWN["qwen3"])
    first, second = (model.gradient([row_of([x, 2, 3, 4], [3])], 1) for x in (0, 1))
    assert first.witnesses != second.witnesses
    assert not np.array_equal(first.gradient, second.gradient)


@pytest.mark.parametrize("spoilt", ["embed_tokens", "norm.weight", "bias", "proj.weight", "lm_h"])
def test_the_kind_of_nan_or_zero_in_a_file_leaves_no_trace(spoilt):
    known = replace(KNOWN["qwen3"], lengths=(9,))

    def answer(nan, zero):
        def read(name):
            values = known.tensor(name)
            values[..., 0] = from_bits(zero)
            if spoilt in name:
                values[..., -1] = from_bits(nan)
            return values

        model = ReferenceModel(known.architecture, read)
        model.set_adapter(known.layout, known.adapter(), ADAPTER_SCALE)
        return known.answer(model.gradient(known.rows, known.labels))

    assert answer(NAN_BITS[0], 0) == answer(NAN_BITS[-1], 2**31)


@pytest.mark.parametrize("name", ["qwen3", "saturation", "overflow", "underflow"])
def test_only_the_steps_that_blow_up_diverge(name):
    known = KNOWN[name]
    sums = reference_of(known).gradient(known.rows, known.labels)
    step = finish_step(sums, known.labels, 1.0, known.architecture.vocabulary)
    assert step.diverges == (name in ("saturation", "overflow"))
    assert np.isfinite(step.gradient).all()


def test_attentions_memory_grows_in_proportion_to_the_row():
    def peak_bytes(length):
        head = round_features(normal(0, length, 8))
        tracemalloc.start()
        try:
            outputs, backward = attend(head, head, head, None)
            backward(outputs)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(512) < 4.2 * peak_bytes(128)
