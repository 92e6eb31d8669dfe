import dataclasses
from contextlib import contextmanager, nullcontext

import pytest

from bootstrap.devnet import ChainOptions, run_devnet
from node.runtime.devnet_plan import plan_nodes
from protocol.rules import DEVNET_TARIFF
from protocol.v2.rules import DEVNET_RULES
from tests.chains import ROOT, anvil_chain
from tests.end_to_end.network import Network

# A requester, a trainer and one group of verifiers.
FIRST_NODES = 2 + DEVNET_RULES.min_seats
MORE_VERIFIERS = 4


@contextmanager
def environment_of_nodes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield patch


@pytest.fixture(scope="package")
def members(tmp_path_factory, llama):
    nodes = FIRST_NODES + MORE_VERIFIERS
    planned = plan_nodes(tmp_path_factory.mktemp("network"), nodes, [str(llama)])
    return [dataclasses.replace(member, module="tests.adversaries") for member in planned]


@pytest.fixture(scope="package")
def devnet(pytestconfig, members):
    folder, first = members[0].home.parent, members[:FIRST_NODES]
    chain = anvil_chain() if pytestconfig.getoption("chain") == "anvil" else nullcontext()
    with chain as rpc, environment_of_nodes() as patch:
        options = ChainOptions(rpc, embedded_flags=("--time-travel",))
        with run_devnet(folder, first, DEVNET_RULES, DEVNET_TARIFF, options, print) as devnet:
            patch.undo()
            yield devnet


@pytest.fixture(scope="package")
def network(devnet, llama, examples):
    """Five nodes or more, which are honest until a test says otherwise."""
    return Network(devnet.network_path.parent, devnet, llama, examples)


@pytest.fixture(scope="package")
def more_verifiers(network, devnet, members):
    """Four more verifiers, for jurors that hold no share. Each costs a process with torch."""
    with environment_of_nodes():
        devnet.start(members[FIRST_NODES:])
    network.verifiers += MORE_VERIFIERS
    network.wait_for_verifiers()
