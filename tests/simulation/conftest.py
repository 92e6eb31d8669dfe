import pytest
import torch

from tests.simulation.devnet import ScriptedWorkshop, simulated_devnet


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    threads = torch.get_num_threads()
    yield ScriptedWorkshop(tmp_path_factory.mktemp("workshop"))
    torch.set_num_threads(threads)


@pytest.fixture
def network(workshop, examples):
    """Nine simulated nodes that are honest until a test says otherwise."""
    with simulated_devnet(workshop, examples) as network:
        yield network
