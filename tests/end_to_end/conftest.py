import dataclasses

import pytest

from bootstrap.devnet import ChainChoice, run_devnet
from node.devnet_plan import plan_members
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from tests.chains import ROOT
from tests.end_to_end.network import Network


@pytest.fixture(scope="package")
def network(tmp_path_factory, llama, examples):
    """Nine nodes that are honest until a test says otherwise, on a chain whose clock can jump."""
    folder = tmp_path_factory.mktemp("network")
    members = [
        dataclasses.replace(member, module="tests.adversaries")
        for member in plan_members(folder, 9, [str(llama)])
    ]
    choice = ChainChoice(embedded_flags=("--time-travel",))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("HF_HUB_OFFLINE", "1")
        with run_devnet(folder, members, DEVNET_RULES, DEVNET_TARIFF, choice, print) as devnet:
            patch.undo()
            yield Network(folder, devnet, llama, examples)
