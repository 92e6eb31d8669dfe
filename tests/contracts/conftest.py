import pytest


@pytest.fixture
def net():
    # Imported here: titanoboa is slow to load, and the JSON-RPC tests do without it.
    from tests.contracts.network import shared_network

    with shared_network().rewound() as network:
        yield network
        network.assert_solvent()
