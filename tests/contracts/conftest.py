import pytest


@pytest.fixture(scope="session")
def deployment(request):
    """The contracts on titanoboa or, for a test marked `ON_BOTH_EVMS`, on anvil too."""
    # Imported here: titanoboa is slow to load, and the JSON-RPC tests do without it.
    from tests.contracts.anvil import hand_mined_anvil
    from tests.contracts.network import Network, shared_network

    if getattr(request, "param", "boa") == "boa":
        yield shared_network()
    else:
        with hand_mined_anvil() as chain:
            yield Network(chain)


@pytest.fixture
def net(deployment):
    with deployment.rewound() as network:
        yield network
        network.assert_solvent()
