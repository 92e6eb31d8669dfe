import pytest
from msgspec.structs import replace

from protocol.grid import MAX_BLOCKS, Grid, log_root
from protocol.log_encoding import to_entry
from tests.protocol.samples import SEED, SPEC, flipped, gradients

FLOAT32 = SPEC.recipe.precision


@pytest.mark.parametrize(
    ("size", "block_size", "blocks"),
    [(1, 64, 1), (64, 64, 1), (65, 64, 2), (64 * 4096, 64, 4096), (64 * 4096 + 1, 65, 4033)],
)
def test_blocks_are_at_least_64_wide_and_at_most_4096(size, block_size, blocks):
    grid = Grid(replace(SPEC, adapter_parameters=size))
    assert (grid.block_size, grid.blocks) == (block_size, blocks)
    assert grid.blocks <= MAX_BLOCKS
    assert grid.coordinates(range(blocks)).tolist() == list(range(size))
    assert [at for x in range(blocks) for at in grid.byte_span(x)] == list(range(3 * size))


def test_some_blocks_hash_alone_as_they_do_among_all():
    grid, (weights, gradient) = Grid(SPEC), gradients(2, SPEC.adapter_parameters)
    blocks = [1, 3, grid.blocks - 1]
    some = grid.coordinates(blocks)
    whole = grid.leaves(grid.weight_hashes(weights), to_entry(gradient, FLOAT32))
    alone = grid.leaves(grid.weight_hashes(weights[some]), to_entry(gradient[some], FLOAT32))
    assert alone == [whole[block] for block in blocks]


def test_a_leaf_covers_both_the_weights_and_the_gradient():
    grid, entry = Grid(SPEC), bytes(192)
    changes = [(SEED, entry), (flipped(SEED, 0), entry), (SEED, flipped(entry, 191))]
    assert len({grid.leaves([hashed], data)[0] for hashed, data in changes}) == 3


def test_a_log_root_covers_the_order_and_number_of_steps():
    one, two = bytes(32), SEED
    logs = [[], [one], [one, one], [one, two], [two, one]]
    assert len({log_root(log) for log in logs}) == len(logs)
