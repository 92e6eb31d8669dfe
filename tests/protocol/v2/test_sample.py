from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from protocol.rows import held_out_count
from protocol.task import AuditMode
from protocol.v2.log import exact_witness, window_count, witness_hash
from protocol.v2.sample import deal, draw_block_sets, window_seed
from tests.protocol.v2.samples import SPEC, seeds_of, spec_of


def dealt(spec, name=0, steps_done=None, diverged=False):
    seeds = seeds_of(window_count(spec), name)
    return deal(spec, steps_done or spec.steps, seeds, diverged=diverged)


def test_the_formats_values():
    assert [share.steps for share in dealt(SPEC)] == [[0, 15], [5, 11], [1, 16]]
    assert window_seed(SPEC, 1, bytes(32)).hex()[:16] == "c7006a9c5754adbf"
    witness = exact_witness(np.arange(4, dtype=np.float32))
    assert (f"{witness:024x}", witness_hash(witness).hex()[:16]) == (
        "99937a265ce2ea9135a48665",
        "29bc0abb9fa995e3",
    )


@pytest.mark.parametrize("copies", [1, 2, 3])
def test_a_full_audit_gives_each_step_to_so_many_different_shares(copies):
    shares = dealt(spec_of(mode=AuditMode.FULL, checked=20, shares=4, copies=copies))
    assert Counter(x for share in shares for x in set(share.steps)) == dict.fromkeys(
        range(20), copies
    )


def test_each_held_out_row_has_one_share():
    rows = sorted(row for share in dealt(SPEC) for row in share.rows)
    assert rows == list(range(held_out_count(SPEC.data.rows)))


@pytest.mark.parametrize("name", range(10))
def test_the_first_step_and_every_window_are_checked(name):
    steps = [x for share in dealt(spec_of(100, checked=3), name) for x in share.steps]
    assert 0 in steps
    assert {step // 8 for step in steps} == set(range(13))


def test_a_later_window_only_adds_to_each_share():
    early = deal(SPEC, 8, seeds_of(1), diverged=False)
    for before, after in zip(early, dealt(SPEC), strict=True):
        assert after.steps[: len(before.steps)] == before.steps
        assert after.block_sets[: len(before.block_sets)] == before.block_sets


def test_a_forger_cannot_tell_which_share_gets_a_step_or_a_set_of_blocks():
    spec = spec_of(mode=AuditMode.FULL, checked=20)
    deals = [dealt(spec, name) for name in range(30)]
    assert {at for each in deals for at, x in enumerate(each) if 19 in x.steps} == {0, 1, 2}
    spec = replace(SPEC, adapter_parameters=10**6)
    assert {dealt(spec, name)[0].block_sets[0].part for name in range(30)} == {0, 1, 2}


def test_the_step_that_is_said_to_diverge_is_checked():
    assert any(17 in share.steps for share in dealt(SPEC, steps_done=17, diverged=True))


def test_a_block_that_moved_far_more_than_the_others_is_drawn():
    changes = np.full(1000, 1e-3, np.float32)
    changes[617] = 0.5
    spec = replace(SPEC, adapter_parameters=10**6)
    for seed in seeds_of(10):
        assert any(617 in blocks for blocks in draw_block_sets(spec, changes, seed))
