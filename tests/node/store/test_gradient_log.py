import os

import pytest
from msgspec.structs import replace

from node.store.gradient_log import GradientLog
from protocol.adapter import initial_weights
from protocol.errors import LocalError
from protocol.fold import Fold
from protocol.log_encoding import from_entry, rounded, to_entry
from protocol.merkle import MerkleTree
from protocol.task import Precision
from tests.protocol.samples import LAYOUT, SPEC, gradients, with_recipe

START = initial_weights(LAYOUT, 1)


@pytest.fixture(params=Precision)
def log(request, tmp_path):
    """Of a task that continues a job, so that it folds from the middle of the schedule."""
    spec = with_recipe(replace(SPEC, first_step=9, steps=5), precision=request.param)
    return GradientLog(tmp_path / "log", spec)


def train(log):
    """Returns the weights before each step and after the last, and the entries."""
    recipe = log.spec.recipe
    fold, weights = Fold(recipe, log.spec.first_step, START), [START]
    entries = [to_entry(each, recipe.precision) for each in gradients(5, LAYOUT.size)]
    log.save("start", START)
    for entry in entries:
        log.append(fold.weights, entry)
        fold.apply(from_entry(entry, recipe.precision))
        weights.append(fold.weights.copy())
    return weights, entries


def test_a_new_log_is_empty(log):
    assert (len(log), log.roots()) == (0, [])


def test_each_step_reads_back_with_the_hashes_that_commit_to_it(log, tmp_path):
    weights, entries = train(log)
    again = GradientLog(tmp_path / "log", log.spec)
    assert len(again) == 5
    for step, root in enumerate(again.roots()):
        hashes = again.hashes(step)
        assert again.entry(step) == entries[step]
        assert hashes.weight_hashes == log.grid.weight_hashes(weights[step])
        assert hashes.leaves == log.grid.leaves(hashes.weight_hashes, entries[step])
        assert root == MerkleTree.whole(hashes.leaves).root


def test_a_whole_log_takes_the_disk_that_it_said_it_would(log, tmp_path):
    train(log)
    assert (tmp_path / "log" / "steps").stat().st_size == log.spec.steps * log.grid.step_bytes


def test_the_weights_of_any_steps_are_rebuilt_bit_for_bit(log):
    weights, _ = train(log)
    rebuilt = list(log.weights_before([0, 2, 3, 5]))
    seen = [rounded(weights[at], log.spec.recipe.precision) for at in (0, 2, 3, 5)]
    assert [each.tobytes() for each in rebuilt] == [each.tobytes() for each in seen]


def test_a_step_torn_by_a_crash_is_dropped_and_written_again(log, tmp_path):
    weights, entries = train(log)
    file = tmp_path / "log" / "steps"
    whole = file.read_bytes()
    os.truncate(file, len(whole) - 1)
    assert len(log) == 4
    log.append(weights[4], entries[4])
    assert file.read_bytes() == whole


def test_an_entry_of_the_wrong_size_is_not_written(log):
    _, entries = train(log)
    with pytest.raises(LocalError, match="does not fit"):
        log.append(START, entries[0][:-2])
    assert len(log) == 5


def test_a_step_past_the_end_is_an_error(log):
    train(log)
    with pytest.raises(LocalError, match="cut short"):
        log.entry(5)


def test_saved_weights_that_are_cut_short_or_missing_are_an_error(log, tmp_path):
    train(log)
    os.truncate(tmp_path / "log" / "start", 4 * LAYOUT.size - 4)
    with pytest.raises(LocalError, match="cut short"):
        log.load("start")
    with pytest.raises(LocalError, match="Cannot read"):
        log.load("end")
