"""Values that every release must derive alike. If one changes, its format needs a new version."""

import struct

import pytest
from msgspec.structs import replace

from protocol.adapter import initial_weights, write_adapter
from protocol.fold import learning_rate
from protocol.grid import Grid, log_root
from protocol.hashing import HashStream, content_hash, digest
from protocol.identity import network_id
from protocol.log_encoding import to_entry
from protocol.merkle import MerkleTree
from protocol.messages import Bid, seal
from protocol.rows import Split, commit_rows
from tests.protocol.samples import (
    LAYOUT,
    MODEL,
    NETWORK,
    RECIPE,
    SEED,
    SPEC,
    gradients,
    keys_of,
    make_row,
)
from tests.protocol.test_receipt import RECEIPT, REQUESTER


def stream():
    return HashStream("pinned", SEED, 5)


def brief(data):
    return content_hash(data).hex()[:24]


def committed():
    return commit_rows([[make_row(2 * pair), make_row(2 * pair + 1)] for pair in range(30)])


def split():
    data, bundle = committed()
    return Split(replace(SPEC, data=data), bundle.groups, SEED)


def step_root():
    grid, (gradient,) = Grid(SPEC), gradients(1, LAYOUT.size)
    hashes = grid.weight_hashes(initial_weights(LAYOUT, 7))
    return MerkleTree.whole(grid.leaves(hashes, to_entry(gradient, RECIPE.precision))).root


def rates():
    return struct.pack("<20d", *(learning_rate(RECIPE, step) for step in range(20)))


DERIVED = {
    "digest": lambda: digest("pinned", b"abc", 5).hex(),
    "stream bytes": lambda: stream().take(16).hex(),
    "stream number": lambda: stream().below(10**9),
    "stream choice": lambda: stream().choose(range(1000), 5),
    "stream permutation": lambda: stream().permutation(8).tolist(),
    "stream uniform": lambda: stream().uniform(2).tolist(),
    "stream signs": lambda: stream().signs(6).tolist(),
    "address": lambda: keys_of("alice").address,
    "peer key": lambda: keys_of("alice").peer_key.hex(),
    "network id": lambda: network_id(1, "0x" + "ab" * 20, SEED).hex(),
    "identity": lambda: brief(keys_of("alice").identity(NETWORK).proof),
    "envelope": lambda: brief(seal(Bid(SEED, 2**70), keys_of("alice"), NETWORK)),
    "model id": lambda: MODEL.id.hex(),
    "spec hash": lambda: SPEC.hash.hex(),
    "initial weights": lambda: brief(initial_weights(LAYOUT, 7).astype("<f4").tobytes()),
    "adapter file": lambda: brief(write_adapter(LAYOUT, initial_weights(LAYOUT, 7))),
    "learning rates": lambda: brief(rates()),
    "data root": lambda: committed()[0].root.hex(),
    "held-out rows": lambda: split().held_out,
    "first batch": lambda: split().batch(0),
    "batch of the second epoch": lambda: split().batch(19),
    "step root": lambda: step_root().hex(),
    "log root": lambda: log_root([step_root(), SEED]).hex(),
    # It holds every field, even at its default, and one that is written otherwise is refused.
    "receipt text": lambda: brief(RECEIPT.signed(REQUESTER).to_bytes()),
}
PINNED = {
    "digest": "3a855315c88298e3c97c58bf613dca81ec1822937b64c35bd645490deb8a68c7",
    "stream bytes": "981a4c0609794e27fd4597a7531a595f",
    "stream number": 285083474,
    "stream choice": [474, 36, 257, 310, 415],
    "stream permutation": [0, 6, 3, 1, 2, 5, 7, 4],
    "stream uniform": [0.04919743537902832, 0.30708229541778564],
    "stream signs": [-1.0, -1.0, -1.0, -1.0, 1.0, 1.0],
    "address": "0xBcEd0fA42344ED65fa27a6Fe0C5d22A6a1000F5a",
    "peer key": "407467b79b4170d70975e8dfd42bdfea894b5927f63de5ba1cc3ab011497a207",
    "network id": "ec61a612a2ccfc408b4814dcd8464122a88efcf3e42778367129fc942af8cdaf",
    "identity": "133905d4a3494573d7c33848",
    "envelope": "4d4969cca4082f3ad3c6e15b",
    "model id": "877d7ce9df1c068e56f73e90fb9e950cca253074f1d2a8eea6819d058ef87cd8",
    "spec hash": "62fcc22f855ca687689ac269ddace60977dfbcb77d92785b4f91c938e2a5656f",
    "initial weights": "3d8ad41603e7d1940a9fac55",
    "adapter file": "d31265ec0d6cdcc68f7b1055",
    "learning rates": "b29fe60e2a01b22a1f9b783a",
    "data root": "f0f95fb30d69474f09a3a6d39627b13c9377162e1d75c7825f3374bae68fd953",
    "held-out rows": [1, 50, 51],
    "first batch": [20, 48, 21, 23],
    "batch of the second epoch": [35, 42, 4, 23],
    "step root": "a482f90e8a95fc6df64a29fb552432c7efb82f3b8b890b7b50083c8f7bb10ceb",
    "log root": "45f6d1d4790485554b6dfa909aa92540f0caa4808380b2a78b319897148edf2a",
    "receipt text": "3dd49ec1e64586c87eea9cc5",
}


@pytest.mark.parametrize("name", DERIVED)
def test_a_derived_value_has_not_drifted(name):
    assert DERIVED[name]() == PINNED[name]
