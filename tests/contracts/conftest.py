import pytest


@pytest.fixture(scope="session", params=["boa", pytest.param("anvil", marks=pytest.mark.full)])
def deployment(request):
    # Imported here: titanoboa is slow to load, and the JSON-RPC tests do without it.
    from tests.contracts.anvil import hand_mined_anvil
    from tests.contracts.network import Network, shared_network

    if request.param == "boa":
        yield shared_network()
    else:
        with hand_mined_anvil() as chain:
            yield Network(chain)


@pytest.fixture
def net(deployment):
    with deployment.rewound() as network:
        yield network
        network.assert_solvent()
