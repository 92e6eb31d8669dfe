"""The contract in `Backend`'s docstring, held against every back end."""

import numpy as np
import pytest
import torch

from node.worker.compute.autograd import AutogradBackend
from node.worker.compute.batch import labels_in, sum_by_row
from node.worker.compute.fused.backend import FusedBackend
from node.worker.memory_estimate import MicroBatchPlan
from tests.node.worker.compute.test_engine import trained_looking
from tests.node.worker.compute.test_fused import make_engine, make_rows

BACKENDS = {
    "autograd": AutogradBackend,
    "fused": lambda model: FusedBackend(model.module, model.adapter_parameters),
}
ROWS = make_rows()
ONE_PASS = MicroBatchPlan(512)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_engine(tmp_path_factory.mktemp("model")).model


@pytest.fixture(params=BACKENDS)
def backend(request, model):
    backend = BACKENDS[request.param](model)
    backend.set_weights(trained_looking(model.layout))
    return backend


def gradient_of(backend, rows=ROWS, plan=ONE_PASS, witness=False):
    return backend.gradient(rows, labels_in(ROWS), plan, witness=witness)


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def test_the_parts_of_a_batch_add_up_to_it(backend):
    whole, first, rest = (gradient_of(backend, rows) for rows in (ROWS, ROWS[:2], ROWS[2:]))

    assert first.loss + rest.loss == pytest.approx(whole.loss, rel=1e-6)
    assert distance(first.gradient + rest.gradient, whole.gradient) < 1e-5


@pytest.mark.parametrize("plan", [MicroBatchPlan(40), MicroBatchPlan(1, recomputes=True)])
def test_a_plan_changes_only_the_rounding(backend, plan):
    assert distance(gradient_of(backend, plan=plan).gradient, gradient_of(backend).gradient) < 1e-5


def test_its_three_kinds_of_loss_agree(backend):
    by_row = backend.row_losses(ROWS, MicroBatchPlan(40))
    in_order = [by_row[at] for at in range(len(ROWS))]

    assert sum_by_row(backend.token_losses(ROWS), ROWS) == pytest.approx(in_order, rel=1e-5)
    assert gradient_of(backend).loss == pytest.approx(sum(in_order) / labels_in(ROWS), rel=1e-5)


def test_a_witness_adds_a_gradient_for_each_token_and_changes_no_bit(backend):
    without, witnessed = gradient_of(backend), gradient_of(backend, witness=True)

    assert torch.equal(witnessed.gradient, without.gradient)
    assert without.input_gradients == {}
    lengths = {at: len(each) for at, each in witnessed.input_gradients.items()}
    assert lengths == {at: row.length for at, row in enumerate(ROWS)}


def test_it_keeps_its_own_weights_and_nothing_of_an_earlier_call(backend, model):
    expected = gradient_of(backend).gradient.clone()
    weights = trained_looking(model.layout)

    backend.set_weights(2 * weights)
    assert not torch.equal(gradient_of(backend).gradient, expected)
    backend.set_weights(weights)
    weights[:] = 0
    gradient_of(backend).gradient.zero_()

    assert torch.equal(gradient_of(backend).gradient, expected)


def test_overflow_shows_in_the_result(backend, model):
    backend.set_weights(np.full(model.layout.size, 1e30, np.float32))

    assert not gradient_of(backend).gradient.isfinite().all()
