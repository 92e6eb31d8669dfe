import random

import pytest

from protocol.trust import eigentrust

NAMES = ["me", *"abcdef"]


def test_a_node_with_no_anchors_and_no_past_tasks_trusts_nobody():
    assert eigentrust("me", [], {"a": {"b": 5}}) == {}


def test_anchors_share_the_trust_of_a_node_with_no_past_tasks():
    assert eigentrust("me", ["a", "b", "me"], {}) == {"a": 0.5, "b": 0.5}


def test_own_tasks_share_half_by_their_value_and_anchors_the_other_half():
    trust = eigentrust("me", ["anchor"], {"me": {"a": 3, "b": 1, "failed": 0}})
    assert trust == {"a": 0.375, "b": 0.125, "anchor": 0.5}


def test_each_peer_keeps_half_and_passes_on_the_rest():
    trust = eigentrust("me", [], {"me": {"a": 1}, "a": {"b": 1, "me": 9}, "b": {"c": 1}})
    assert trust == {"a": 0.5, "b": 0.25, "c": 0.25}


def test_a_ring_that_no_trust_reaches_gets_none():
    ring = {"x": {"y": 1e30, "a": 1e30}, "y": {"x": 1e30}}
    assert eigentrust("me", [], {"me": {"a": 1}, **ring}) == {"a": 1}


@pytest.mark.parametrize("size", [2, 10, 100])
def test_a_ring_holds_just_what_flows_into_it(size):
    names = [f"ring {at}" for at in range(size)]
    ring = {name: {other: 1e30 for other in names if other != name} for name in names}
    trust = eigentrust("me", [], {"me": {"honest": 9, names[0]: 1}, **ring})
    assert sum(trust[name] for name in names) == pytest.approx(0.1)


@pytest.mark.parametrize("seed", range(20))
def test_trust_is_neither_made_nor_lost(seed):
    chance = random.Random(seed)
    anchors = set(chance.sample(NAMES, chance.randrange(3)))
    local_trust = {
        name: {to: chance.choice([0, 1, 10**24]) for to in chance.sample(NAMES, 3) if to != name}
        for name in chance.sample(NAMES, 5)
    }
    trust = eigentrust("me", anchors, local_trust)
    has_source = bool(anchors - {"me"}) or any(local_trust.get("me", {}).values())
    assert sum(trust.values()) == pytest.approx(float(has_source))
    assert "me" not in trust
