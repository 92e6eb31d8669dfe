from itertools import combinations

import pytest

from protocol.errors import PeerError
from protocol.hashing import digest
from protocol.merkle import MerkleTree
from tests.protocol.samples import flipped

LEAVES = [digest("leaf", number) for number in range(21)]
TREE = MerkleTree.whole(LEAVES)


def some(*indices):
    return {index: LEAVES[index] for index in indices}


@pytest.mark.parametrize("size", range(1, 10))
def test_every_subset_of_leaves_proves_the_root(size):
    tree = MerkleTree.whole(LEAVES[:size])
    for count in range(1, size + 1):
        for indices in combinations(range(size), count):
            assert MerkleTree(size, some(*indices), tree.prove(indices)).root == tree.root


def test_a_partial_tree_can_prove_a_part_of_itself():
    partial = MerkleTree(21, some(2, 3, 11, 20), TREE.prove([2, 3, 11, 20]))
    assert partial.prove([3, 20]) == TREE.prove([3, 20])


def test_neighbours_share_their_proof():
    assert len(TREE.prove([0, 1])) == len(TREE.prove([0])) - 32
    assert TREE.prove(range(21)) == b""


def test_another_leaf_gives_another_root():
    assert MerkleTree(21, {4: LEAVES[5]}, TREE.prove([4])).root != TREE.root


def test_a_leaf_cannot_move_to_another_index():
    assert MerkleTree(21, {5: LEAVES[4]}, TREE.prove([4])).root != TREE.root


def test_every_hash_of_a_proof_counts():
    proof = TREE.prove([4, 17])
    for position in range(0, len(proof), 32):
        assert MerkleTree(21, some(4, 17), flipped(proof, position)).root != TREE.root


def test_repeating_the_last_leaf_gives_another_root():
    assert MerkleTree.whole([*LEAVES, LEAVES[-1]]).root != TREE.root


@pytest.mark.parametrize("change", [-32, -1, 1, 32])
def test_a_proof_of_the_wrong_length_is_refused(change):
    proof = TREE.prove([4])
    with pytest.raises(PeerError, match="wrong length"):
        MerkleTree(21, some(4), (proof + bytes(32))[: len(proof) + change])


def test_a_proof_of_no_leaves_is_refused():
    with pytest.raises(PeerError, match="at least one leaf"):
        MerkleTree(21, {}, TREE.root)


@pytest.mark.parametrize("index", [-1, 1])
def test_a_leaf_outside_the_tree_is_refused(index):
    with pytest.raises(PeerError, match="outside"):
        MerkleTree(1, {0: LEAVES[0], index: LEAVES[1]})
