import pytest
import torch

from tests.simulation.devnet import ScriptedDispatcher, simulated_devnet


@pytest.fixture(scope="module")
def dispatcher(tmp_path_factory):
    threads = torch.get_num_threads()
    yield ScriptedDispatcher(tmp_path_factory.mktemp("dispatcher"))
    torch.set_num_threads(threads)


@pytest.fixture
def network(dispatcher, examples):
    """Nine simulated nodes that are honest until a test says otherwise."""
    with simulated_devnet(dispatcher, examples) as network:
        yield network
