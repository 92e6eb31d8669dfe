import random

import pytest

from node.net import discovery
from tests.node.net.peers import Peers
from tests.node.net.three_peers import ThreePeers


@pytest.fixture
async def peers(nursery):
    random.seed(0)  # GossipSub picks its mesh with the global generator.
    return Peers(nursery)


@pytest.fixture
async def net(peers, mock_clock):
    return await ThreePeers().start(peers, mock_clock)


@pytest.fixture
def no_maintenance(monkeypatch):
    """Peers keep only the connections that the test makes."""
    monkeypatch.setattr(discovery, "MAINTENANCE_INTERVAL_S", 3600)


@pytest.fixture
def no_lookup_on_joining(monkeypatch, no_maintenance):
    monkeypatch.setattr(discovery, "JOIN_LOOKUP_TIMEOUT_S", 0)


@pytest.fixture
def quick_maintenance(monkeypatch):
    monkeypatch.setattr(discovery, "MAINTENANCE_INTERVAL_S", 0.1)
