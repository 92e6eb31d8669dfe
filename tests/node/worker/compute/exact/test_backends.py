"""Each back end that runs on a CPU equals the reference, however the work is divided."""

import random
from functools import cache

import numpy as np
import pytest
import torch

from node.worker.compute.exact.cpu import threads, tiles
from node.worker.compute.exact.model import ExactModel
from node.worker.compute.exact.selection import candidates
from node.worker.compute.exact.self_test import answer_of, find_fault
from node.worker.memory_estimate import MicroBatchPlan
from protocol.adapter import Layout, initial_weights
from protocol.exact.reference import ReferenceModel
from protocol.exact.vectors import ADAPTER_SCALE, ALL_TARGETS, KNOWN_STEPS, KnownStep
from protocol.rows import SALT_BYTES, Row

CPU = torch.device("cpu")
every_backend = pytest.mark.parametrize("backend", list(candidates(CPU, 1)))


def random_step(seed):
    """Sizes at and around the edges of tiles, blocks, panels and sweeps."""
    pick = random.Random(seed).choice
    key_heads, family = pick([1, 2]), ("llama", "mistral", "qwen2", "qwen3")[seed % 4]
    config = {
        "model_type": family,
        "vocab_size": pick([7, 64, 129, 320]),
        "hidden_size": pick([8, 64, 120, 192, 264]),
        "intermediate_size": pick([24, 128, 200, 320]),
        "num_hidden_layers": pick([1, 2]),
        "num_attention_heads": key_heads * pick([1, 3]),
        "num_key_value_heads": key_heads,
        "head_dim": pick([8, 40, 64, 128]),
        "sliding_window": pick([1, 17, 64, 65, 130]),
    }
    lengths = (pick([2, 16, 17, 18]), pick([49, 65, 66]), (130, 81, 400)[seed % 3])
    targets = ALL_TARGETS if seed % 2 else (pick(ALL_TARGETS),)
    return KnownStep(f"random {seed}", config, pick([1, 8, 16, 33]), lengths, "", targets)


@cache
def with_reference(seed):
    step = random_step(seed)
    reference = ReferenceModel(step.architecture, step.tensor)
    reference.set_adapter(step.layout, step.adapter(), ADAPTER_SCALE)
    answer = step.answer(reference.gradient(step.rows, step.labels))
    return step, answer, reference.row_losses(step.rows)


def model_of(step, kernels):
    model = ExactModel(step.architecture, step, kernels)
    model.set_adapter(step.layout, step.adapter(), ADAPTER_SCALE)
    return model


@pytest.fixture
def unkind_machine(monkeypatch):
    """New memory is full of NaN, and even the smallest kernel is split among threads."""
    allocate = tiles.AlignedVectors.__init__

    def allocate_dirty(self, count):
        allocate(self, count)
        self._memory.fill(0xFF)

    monkeypatch.setattr(tiles.AlignedVectors, "__init__", allocate_dirty)
    monkeypatch.setattr(threads, "_MIN_WORK", 1)


@every_backend
def test_it_passes_the_self_test(backend):
    assert find_fault(candidates(CPU, 2)[backend]()) is None


@every_backend
@pytest.mark.parametrize("seed", range(6))
def test_it_equals_the_reference_at_awkward_sizes(backend, seed, unkind_machine):
    step, answer, losses = with_reference(seed)
    kernels = candidates(CPU, 1 + seed % 3)[backend]()
    kernels.max_logits = 5000 if seed % 2 else kernels.max_logits
    plan = MicroBatchPlan((4096, 1, 100)[seed // 2], recomputes=seed in (1, 2))
    model = model_of(step, kernels)
    assert step.answer(model.gradient(step.rows, step.labels, plan, witness=True)) == answer
    assert model.row_losses(step.rows, plan) == losses


def test_passes_that_run_side_by_side_add_up_alike():
    known, fastest = KNOWN_STEPS[0], next(iter(candidates(CPU, 3).values()))
    assert answer_of(fastest(), known, MicroBatchPlan(3 * 140)) == known.expected


@every_backend
def test_nothing_is_left_of_an_earlier_adapter(backend):
    known = KNOWN_STEPS[1]
    model = ExactModel(known.architecture, known, candidates(CPU, 1)[backend]())
    other = known.architecture.adapter_layout(3, ALL_TARGETS)
    model.set_adapter(other, np.ones(other.size, np.float32), 7.0)
    model.set_adapter(known.layout, known.adapter(), ADAPTER_SCALE)
    sums = model.gradient(known.rows, known.labels, MicroBatchPlan(512), witness=True)
    assert known.answer(sums) == known.expected


def test_a_label_outside_the_vocabulary_never_reaches_a_kernel():
    known, fastest = KNOWN_STEPS[1], next(iter(candidates(CPU, 1).values()))
    row = Row(np.array([1, 2**31], "<u4").tobytes(), b"\0\1", bytes(SALT_BYTES))
    with pytest.raises(ValueError, match="outside the vocabulary"):
        model_of(known, fastest()).row_losses([row], MicroBatchPlan(512))


@every_backend
def test_an_adapter_whose_b_is_zero_changes_no_loss(backend):
    """So the engine may leave it out."""
    known, plan = KNOWN_STEPS[1], MicroBatchPlan(512)
    model = ExactModel(known.architecture, known, candidates(CPU, 1)[backend]())
    model.set_adapter(known.layout, initial_weights(known.layout, 0), ADAPTER_SCALE)
    losses = model.row_losses(known.rows, plan)
    model.set_adapter(Layout(()), np.zeros(1, np.float32), 1.0)
    assert model.row_losses(known.rows, plan) == losses
