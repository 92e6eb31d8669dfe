import itertools
import math
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from protocol.grid import Grid
from protocol.hashing import HashStream, digest
from protocol.sampling import (
    SAMPLED_BLOCKS,
    block_changes,
    catch_chance,
    default_audit_steps,
    draw_blocks,
    draw_sample,
    draw_steps,
)
from protocol.task import Audit, AuditMode
from tests.protocol.samples import SEED, SPEC, UNAUDITED

SEEDS = [digest("seed", number) for number in range(1000)]
WIDE = replace(SPEC, adapter_parameters=64 * 500 - 9)
START = np.zeros(WIDE.adapter_parameters, np.float32)
END = HashStream("end").uniform(WIDE.adapter_parameters)


@pytest.mark.parametrize(
    ("steps", "checked"), [(1, 1), (2, 2), (3, 3), (100, 3), (101, 4), (2000, 60), (2001, 60)]
)
def test_three_percent_of_steps_are_checked_from_3_to_60(steps, checked):
    assert default_audit_steps(steps) == checked


@pytest.mark.parametrize(("steps_done", "count"), [(1, 1), (1, 3), (2, 3), (50, 1), (50, 5)])
def test_the_first_step_is_always_checked_and_none_twice(steps_done, count):
    for seed in SEEDS[:50]:
        steps = draw_steps(steps_done, count, seed)
        assert steps[0] == 0
        assert steps == sorted(set(steps) & set(range(steps_done)))
        assert len(steps) == min(count, steps_done)


def test_a_run_that_diverged_at_once_has_no_step_to_check():
    assert draw_steps(0, 3, SEED) == []


def test_every_later_step_is_equally_likely():
    counts = Counter(step for seed in SEEDS for step in draw_steps(21, 5, seed))
    assert all(155 < counts[step] < 245 for step in range(1, 21))


@pytest.mark.parametrize(
    ("steps", "checked", "forged"), [(1000, 30, 10), (1000, 30, 100), (20, 3, 10), (20, 3, 18)]
)
def test_the_stated_catch_chance_is_what_real_draws_give(steps, checked, forged):
    caught = [max(draw_steps(steps, checked, seed)) >= steps - forged for seed in SEEDS]
    stated = catch_chance([(steps, checked)], forged)
    assert abs(np.mean(caught) - stated) <= 3.5 * (stated * (1 - stated) / len(SEEDS)) ** 0.5


@pytest.mark.parametrize(
    ("checked", "forged", "chance"), [(0, 5, 0), (3, 0, 0), (1, 9, 0), (1, 10, 1), (10, 1, 1)]
)
def test_the_catch_chance_at_its_edges(checked, forged, chance):
    assert catch_chance([(10, checked)], forged) == pytest.approx(chance)


def test_a_default_audit_catches_a_tenth_of_1000_steps_95_times_in_100():
    assert catch_chance([(1000, default_audit_steps(1000))], 100) >= 0.95


@pytest.mark.parametrize("changes", [[0] * 500, [1] * 500, [0] * 499 + [1], [3] * 10])
def test_a_full_sample_of_blocks_is_drawn_whatever_changed(changes):
    blocks = draw_blocks(changes, SEED)
    assert blocks == sorted(set(blocks) & set(range(len(changes))))
    assert len(blocks) == min(SAMPLED_BLOCKS, len(changes))


def test_a_small_strong_edit_is_hit_and_an_unchanged_block_can_be():
    end = END.copy()
    end[64 * 123] = 100
    end[:64] = 0
    changes = block_changes(Grid(WIDE), START, end)
    counts = Counter(block for seed in SEEDS[:200] for block in draw_blocks(changes, seed))
    assert counts[123] == 200
    assert 3 < counts[0] < 30


def test_the_largest_finite_change_does_not_overflow():
    huge = np.full_like(START, np.finfo(np.float32).max)
    assert min(block_changes(Grid(WIDE), -huge, huge)) > 0


def test_the_seed_picks_the_sample():
    first, again, other = (draw_sample(WIDE, 20, 0, SEEDS[at], START, END) for at in (0, 0, 1))
    assert first == again
    assert first.steps != other.steps
    assert first.blocks != other.blocks


@pytest.mark.parametrize(("groups", "steps_done"), [(1, 20), (3, 20), (8, 20), (8, 2)])
def test_a_full_audits_groups_cover_every_step_and_block_once(groups, steps_done):
    spec = replace(WIDE, audit=Audit(AuditMode.FULL, 20, groups))
    samples = [draw_sample(spec, steps_done, group, SEED, START, END) for group in range(groups)]
    assert [step for sample in samples for step in sample.steps] == list(range(steps_done))
    assert [block for sample in samples for block in sample.blocks] == list(range(500))


def test_no_audit_samples_nothing():
    sample = draw_sample(UNAUDITED, 20, 0, SEED, START, END)
    assert (sample.steps, sample.blocks) == ([], [])


@pytest.mark.parametrize("forged", range(1, 17))
def test_a_jobs_chance_is_that_against_the_best_way_to_spread_the_forgery(forged):
    tasks = [(4, 3), (9, 3), (7, 2)]

    def missed(steps, checked, count):
        return math.comb(max(steps - 1 - count, 0), checked - 1) / math.comb(steps - 1, checked - 1)

    spreads = itertools.product(*(range(steps + 1) for steps, _ in tasks))
    best = max(
        math.prod(missed(*task, count) for task, count in zip(tasks, spread, strict=True))
        for spread in spreads
        if sum(spread) == forged
    )
    assert catch_chance(tasks, forged) == pytest.approx(1 - best)
