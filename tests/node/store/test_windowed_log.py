"""A log in windows, from made-up gradients to the checks of its blocks."""

import numpy as np
import pytest
from msgspec.structs import replace

from node.store.evidence_files import _write_blocks, reading_blocks
from node.store.windowed_log import open_log
from protocol.errors import PeerError
from protocol.fold import Fold, Moments, are_reachable
from protocol.log_encoding import rounded, to_entry
from protocol.opening import ForgeryError
from protocol.v2.fold_checks import TaskEnds, check_block_set, check_changes
from protocol.v2.log import steps_in
from tests.protocol.samples import gradients
from tests.protocol.v2.samples import SPEC as SMALL

SPEC = replace(SMALL, adapter_parameters=3000)
START = gradients(1, 3000)[0] * np.float32(100)
GRADIENTS = [rounded(each, SPEC.recipe.precision) for each in gradients(SPEC.steps, 3000)]


def train(folder, until=SPEC.steps, tamper=lambda step, fold: None):
    log = open_log(folder, SPEC)
    first, weights, moments = log.resume(START, None)
    fold = Fold(SPEC.recipe, first, weights, moments)
    for step in range(first, until):
        tamper(step, fold)
        if step >= len(log):
            if log.starts_window(step):
                log.start_window(step, fold.state())
            log.append(fold.weights, to_entry(GRADIENTS[step], SPEC.recipe.precision), step)
        fold.apply(GRADIENTS[step])
    if until == SPEC.steps:
        log.close(fold.state(), None)
    return log, fold


def check(log, fold, window, file_of=None):
    path, blocks = log._folder / "blocks", range(log.grid.blocks)
    _write_blocks(file_of or log, window, steps_in(SPEC, window, SPEC.steps), [(blocks, path)])
    ends = TaskEnds([START], fold.state())
    with reading_blocks(path, SPEC) as evidence:
        check_block_set(SPEC, log.summary(b""), ends, window, blocks, *evidence)


def test_windows_change_no_bit_of_one_long_run(tmp_path):
    whole = Fold(SPEC.recipe, 0, START)
    for gradient in GRADIENTS:
        whole.apply(gradient)
    log, fold = train(tmp_path)

    assert fold.weights.tobytes() == whole.weights.tobytes()
    assert are_reachable(SPEC.recipe, Moments(*fold.state()[1:], SPEC.steps))
    check_changes(SPEC, log.summary(b""), START, fold.weights)
    for window in range(3):
        check(log, fold, window)


@pytest.mark.parametrize("stop", [8, 9, 16, 19])
def test_training_resumes_to_the_same_commitment_with_earlier_windows_deleted(tmp_path, stop):
    stopped, _ = train(tmp_path / "stopped", stop)
    reached = stopped.window
    for window in range(reached):
        stopped.delete_steps(window)
    resumed, whole = train(tmp_path / "stopped")[0], train(tmp_path / "whole")[0]

    assert resumed.summary(b"") == whole.summary(b"")
    assert resumed.witness(3) == 3
    assert resumed.first_with_steps() == reached


@pytest.mark.parametrize("vector", range(3), ids=["weights", "means", "squares"])
def test_an_edit_between_two_windows_is_a_forgery(tmp_path, vector):
    def edit(step, fold):
        fold.state()[vector][1234] *= np.float32(1.001 if step == 8 else 1)

    with pytest.raises(ForgeryError, match="after window 1 does not follow"):
        check(*train(tmp_path, tamper=edit), 0)


def test_forged_momentum_is_caught_with_no_sample(tmp_path):
    def throw(step, fold):
        if step == 8:
            fold.state()[1][5] = 1.0

    log, fold = train(tmp_path, tamper=throw)
    with pytest.raises(ForgeryError, match="as far as window 2 does"):
        check_changes(SPEC, log.summary(b""), START, fold.weights)
    with pytest.raises(ForgeryError, match="a state that Adam cannot reach"):
        check(log, fold, 1)


def test_another_logs_evidence_proves_nothing_against_the_trainer(tmp_path):
    other, _ = train(tmp_path / "other", tamper=lambda _, fold: fold.weights.fill(0))
    with pytest.raises(PeerError, match="not the committed one"):
        check(*train(tmp_path / "honest"), 1, other)
