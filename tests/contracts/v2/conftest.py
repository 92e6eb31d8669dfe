import pytest


@pytest.fixture(scope="module")
def deployment(request):
    """Version 2 on titanoboa or, for a test marked `ON_BOTH_EVMS`, on anvil too."""
    from tests.contracts.anvil import hand_mined_anvil
    from tests.contracts.v2.network import NetworkV2, temporary_network

    if getattr(request, "param", "boa") == "boa":
        with temporary_network() as network:
            yield network
    else:
        with hand_mined_anvil() as chain:
            yield NetworkV2(chain)


@pytest.fixture
def net(deployment):
    with deployment.rewound() as network:
        yield network
        network.assert_solvent()
        network.assert_ledger_agrees()
