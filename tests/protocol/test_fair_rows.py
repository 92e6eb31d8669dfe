import math
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from node.data.prepare import TokenRow
from node.data.stats import DatasetStats, group_rows
from protocol import fair_rows
from protocol.hashing import digest
from protocol.rows import Split
from protocol.task import Dataset
from tests.protocol.samples import SPEC


def rows_of(sizes, *, are_copies=False):
    prompts = np.repeat(np.arange(len(sizes)), sizes).tolist()
    return [
        TokenRow(
            np.array([prompt, 0 if are_copies else at], "u4"), np.arange(2) > 0, b"%d" % prompt
        )
        for at, prompt in enumerate(prompts)
    ]


def share_held_out(sizes, first_row):
    """The mean share of the held-out rows that come from `first_row` on."""
    groups = np.array(sizes, "<u4").tobytes()
    data = Dataset(b"r" * 32, digest("groups", groups), sum(sizes), 50_000, 80)
    splits = (Split(replace(SPEC, data=data), groups, digest("seed", n)) for n in range(30))
    return np.mean([np.array(split.held_out) >= first_row for split in splits])


@pytest.mark.parametrize("are_copies", [False, True])
@pytest.mark.parametrize("junk", [[250], [50] * 5, [20] * 12])
def test_a_node_breaks_up_groups_that_would_fill_the_held_out_rows(junk, are_copies):
    sizes = [1] * 750 + junk
    assert share_held_out(sizes, 750) > 0.75
    assert fair_rows.held_out_bias(Counter(sizes)) > fair_rows.MAX_BIAS

    rows, stats = rows_of(sizes, are_copies=are_copies), DatasetStats()
    grouped = list(map(len, group_rows(rows)))
    assert share_held_out(grouped, 750) == pytest.approx(0.25, abs=0.05)
    for row in rows:
        stats.add(row)
    assert f"both held out and trained on (prompts: {len(junk)})" in stats.notes[-1]


@pytest.mark.parametrize(
    "sizes",
    [[1] * 100, [100] * 10, [1] * 500 + [10] * 50, [1] * 30 + [10], [*range(1, 40)]],
    ids=["single", "even", "half in tens", "small", "every size"],
)
def test_ordinary_groups_are_kept(sizes):
    assert list(map(len, group_rows(rows_of(sizes)))) == sizes


def test_only_the_largest_groups_are_broken():
    assert fair_rows.largest_fair_group([1] * 700 + [2] * 50 + [200]) == 2


def test_rows_may_be_four_times_as_long_as_was_priced_and_no_more():
    assert not fair_rows.is_too_heavy_to_train(SPEC.data, [200, 200])
    assert fair_rows.is_too_heavy_to_train(SPEC.data, [200, 201])


@pytest.mark.parametrize("longest_row", [400, 4096, 131_072])
def test_a_sample_of_rows_that_a_trainer_took_is_almost_never_refused(longest_row):
    """By Chernoff's bound, for the worst lengths: a row is either the longest, or nothing."""
    data = replace(SPEC.data, longest_row=longest_row)
    for rows in range(1, 20_000, 7):
        mean = fair_rows.TRAINED_FACTOR * rows * data.tokens / data.rows / longest_row
        limit = fair_rows.max_checked_tokens(data, rows) / longest_row
        assert limit - mean + limit * math.log(mean / limit) < math.log(1e-8)
