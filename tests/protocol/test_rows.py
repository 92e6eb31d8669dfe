from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from protocol.codec import decode, encode
from protocol.errors import PeerError
from protocol.hashing import digest
from protocol.rows import (
    ProvenRows,
    Row,
    RowBundle,
    RowTree,
    Split,
    commit_rows,
    held_out_count,
    largest_group,
    max_bundle_bytes,
)
from protocol.task import MAX_ROW_TOKENS, Dataset
from tests.protocol.samples import SEED, SEEDED, SPEC, make_row, with_recipe

DATA, BUNDLE = commit_rows([[make_row(number)] for number in range(40)])
TREE = RowTree(DATA, range(40), BUNDLE.proven)


def split_of(sizes, seed=SEED, rows=None, spec=SPEC):
    groups = sizes if isinstance(sizes, bytes) else np.array(sizes, "<u4").tobytes()
    rows = rows or sum(sizes)
    data = Dataset(bytes(32), digest("groups", groups), rows, 2 * rows, 2)
    return Split(replace(spec, data=data), groups, seed)


fair_sizes = st.lists(st.integers(1, 12), min_size=2, max_size=150).filter(
    lambda sizes: max(sizes) <= largest_group(sum(sizes))
)
seeds = st.binary(min_size=32, max_size=32)


@pytest.mark.parametrize(
    ("labels", "fault"),
    [
        (b"\1\1\0", "none on its first token"),
        (b"\0\0\0", "needs a label"),
        (b"\0\1\2", "needs a label"),
        (b"\0\1", "differ in length"),
        (b"", "differ in length"),
    ],
)
def test_a_row_with_unusable_labels_is_refused(labels, fault):
    data = encode(make_row(0, 3)).replace(b"\xc4\3\0\1\1", bytes([0xC4, len(labels)]) + labels)
    with pytest.raises(PeerError, match=fault):
        decode(data, Row)


def test_a_row_stops_at_its_token_limit():
    assert decode(encode(make_row(0, MAX_ROW_TOKENS)), Row).length == MAX_ROW_TOKENS
    with pytest.raises(PeerError, match="token_bytes"):
        decode(encode(make_row(0, MAX_ROW_TOKENS + 1)), Row)


def test_proven_rows_can_be_proven_onward():
    held = RowTree(DATA, [30, 3, 17], TREE.prove([3, 17, 30]))
    assert RowTree(DATA, [17, 17], held.prove([17, 17])).rows == {17: make_row(17)}


@pytest.mark.parametrize(
    "change", [{"salt": bytes(16)}, {"token_bytes": bytes(24)}, {"label_bytes": b"\0\0\1\1\1\1"}]
)
def test_a_changed_row_is_refused(change):
    proven = ProvenRows((replace(make_row(3), **change),), TREE.prove([3]).proof)
    with pytest.raises(PeerError, match="not the ones"):
        RowTree(DATA, [3], proven)


def test_a_committed_row_cannot_stand_in_for_another():
    with pytest.raises(PeerError, match="not the ones"):
        RowTree(DATA, [4], TREE.prove([3]))


def test_too_few_rows_are_refused():
    with pytest.raises(PeerError, match="expected 2 rows, got 1"):
        RowTree(DATA, [3, 4], TREE.prove([3]))


@pytest.mark.parametrize("understated", [{"longest_row": 5}, {"tokens": 239}])
def test_rows_longer_than_was_paid_for_are_refused(understated):
    with pytest.raises(PeerError, match="longer than the task says"):
        RowTree(replace(DATA, **understated), range(40), BUNDLE.proven)


@pytest.mark.parametrize("every", [1, 2, 7])
def test_an_honest_bundle_fits_its_limit(every):
    data, bundle = commit_rows([[make_row(number, 2)] for number in range(600)])
    proven = RowTree(data, range(600), bundle.proven).prove(range(0, 600, every))
    assert len(encode(RowBundle(bundle.groups, proven))) <= max_bundle_bytes(data)


@pytest.mark.parametrize(("rows", "count"), [(2, 1), (20, 1), (21, 2), (960, 48), (961, 48)])
def test_one_row_in_twenty_is_held_out_up_to_48(rows, count):
    assert held_out_count(rows) == len(split_of([1] * rows).held_out) == count


@SEEDED
@given(fair_sizes, seeds)
def test_no_held_out_prompt_is_trained_on_and_no_other_is_lost(sizes, seed):
    split, group_of = split_of(sizes, seed), np.repeat(range(len(sizes)), sizes)
    held_out_prompts = set(group_of[split.held_out])
    assert len(set(split.held_out)) == held_out_count(sum(sizes))
    assert split.training == [
        row for row, group in enumerate(group_of) if group not in held_out_prompts
    ]
    assert split.training


@SEEDED
@given(fair_sizes, seeds, st.integers(1, 40))
def test_each_epoch_has_every_training_row_once_and_no_other(sizes, seed, batch_size):
    split = split_of(sizes, seed, spec=with_recipe(batch_size=batch_size))
    epoch = len(split.training)
    batches = [split.batch(step) for step in range(-(-3 * epoch // batch_size))]
    order = [row for batch in batches for row in batch]
    assert {len(batch) for batch in batches} == {batch_size}
    for start in range(0, 3 * epoch, epoch):
        assert sorted(order[start : start + epoch]) == split.training


def test_each_epoch_has_its_own_order():
    split = split_of([1] * 40, spec=with_recipe(batch_size=38))
    assert split.training != split.batch(0) != split.batch(1)


def test_a_task_that_continues_a_job_continues_its_order():
    later = split_of([1] * 40, spec=replace(SPEC, first_step=12, steps=8))
    sequel = split_of([1] * 40, spec=replace(SPEC, skipped_rows=12 * SPEC.recipe.batch_size))
    assert later.batch(2) == sequel.batch(2) == split_of([1] * 40).batch(14)


def test_the_requester_cannot_tell_which_row_will_be_held_out():
    drawn = Counter(split_of([1] * 10, digest("seed", at)).held_out[0] for at in range(2000))
    assert all(150 < drawn[row] < 250 for row in range(10))


def test_a_prompt_may_have_a_quarter_of_the_rows_and_no_more():
    assert split_of([10] + [1] * 30).training
    with pytest.raises(PeerError, match="fairly"):
        split_of([11] + [1] * 29)


@pytest.mark.parametrize(
    "sizes",
    [[], [1] * 39, [1] * 41, [0] + [1] * 40, [2**32 - 1] + [1] * 41],
    ids=["none", "a row left out", "a row too many", "an empty group", "a sum that wraps"],
)
def test_groups_that_do_not_divide_the_rows_are_refused(sizes):
    with pytest.raises(PeerError, match="fairly"):
        split_of(sizes, rows=40)


def test_groups_with_a_ragged_end_are_refused():
    with pytest.raises(PeerError, match="prompt groups"):
        split_of(BUNDLE.groups + b"\0", rows=40)


def test_other_groups_than_the_committed_ones_are_refused():
    with pytest.raises(PeerError, match="not the ones"):
        Split(replace(SPEC, data=DATA), np.array([2] * 20, "<u4").tobytes(), SEED)
