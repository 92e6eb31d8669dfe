import pytest

from protocol.rules import DEVNET_RULES
from tests.simulation.devnet import simulated_devnet


@pytest.fixture
def network(dispatcher, examples):
    """Nine simulated nodes on version 1 of the market."""
    with simulated_devnet(dispatcher, examples, rules=DEVNET_RULES) as network:
        yield network
