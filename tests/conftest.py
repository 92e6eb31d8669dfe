import os
from pathlib import Path

import pytest

from node.common.imports import importing_libraries
from tests.tiny import make_tiny_gpt2, make_tiny_llama, write_examples

SHARED_NETWORK = "shared network"
# These start first, so that the workers end together.
LONGEST_GROUPS = [
    SHARED_NETWORK,
    "end_to_end/test_upgrade",
    "end_to_end/test_commands",
    "contracts/v2/test_search",
    "simulation/test_cheats",
    "contracts/test_properties",
    "namespaces/test_behind_nat",
    "simulation/test_many_tasks",
    "simulation/test_roles",
    "node/runtime/test_full_disk",
    "node/chain/test_real_chain",
    "release/test_resumed_devnet",  # It shares a folder with the upgrade, so it comes later.
    "contracts/test_sender",
    "contracts/test_gas",
    "simulation/test_robbery",
    "simulation/v1/test_disputes",
    "simulation/v1/test_market",
    "simulation/v1/test_trainers",
    "simulation/v1/test_audits",
]


def pytest_configure():
    # Before torch loads: threads that spin while they wait starve the tests beside them.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing_libraries():
        return (yield)


def pytest_addoption(parser):
    help_text = "What the end-to-end tests' shared network runs on."
    parser.addoption("--chain", choices=["embedded", "anvil"], default="embedded", help=help_text)


def group_of(item):
    """Name the tests that one worker runs together, since they share a file's fixtures."""
    if "devnet" in item.fixturenames and item.path.parent.name == "end_to_end":
        return SHARED_NETWORK
    return item.path.relative_to(Path(__file__).parent).with_suffix("").as_posix()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    rank = {group: at - len(LONGEST_GROUPS) for at, group in enumerate(LONGEST_GROUPS)}
    # Idle nodes take processor time too, so the shared network grows as late as it can.
    items.sort(key=lambda x: (rank.get(group_of(x), 0), "appeal_verifiers" in x.fixturenames))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
        if config.getoption("chain") == "anvil" and item.get_closest_marker("both_chains"):
            item.add_marker(pytest.mark.full)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return make_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return make_tiny_gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    return write_examples(tmp_path_factory.mktemp("data") / "examples.jsonl", 100)
