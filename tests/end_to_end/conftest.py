import dataclasses
import os
from contextlib import nullcontext

import pytest

from bootstrap.devnet import ChainOptions, fitted_rules, run_devnet
from node.runtime.devnet_plan import plan_members, verifiers_among
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from tests.chains import ROOT, anvil_chain
from tests.end_to_end.network import Network

# Three are enough, and much quicker, while working on a test that counts no votes.
NODES = int(os.environ.get("PEERTUNE_TEST_NODES", "9"))


@pytest.fixture(scope="package")
def network(pytestconfig, tmp_path_factory, llama, examples):
    """Nine nodes that are honest until a test says otherwise, on a chain whose clock can jump."""
    folder = tmp_path_factory.mktemp("network")
    members = [
        dataclasses.replace(member, module="tests.adversaries")
        for member in plan_members(folder, NODES, [str(llama)])
    ]
    rules = fitted_rules(DEVNET_RULES, verifiers_among(NODES))
    chain = anvil_chain() if pytestconfig.getoption("chain") == "anvil" else nullcontext()
    with chain as rpc, pytest.MonkeyPatch.context() as patch:
        choice = ChainOptions(rpc, embedded_flags=("--time-travel",))
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("HF_HUB_OFFLINE", "1")
        with run_devnet(folder, members, rules, DEVNET_TARIFF, choice, print) as devnet:
            patch.undo()
            yield Network(folder, devnet, llama, examples)
