import pytest

from tests.tiny import make_tiny_gpt2, make_tiny_llama, write_examples


def pytest_addoption(parser):
    help_text = "What the end-to-end tests' shared network runs on."
    parser.addoption("--chain", choices=["embedded", "anvil"], default="embedded", help=help_text)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """In parallel, a file's tests share its fixtures, and all end-to-end tests one network."""
    items.sort(key=lambda item: item.path.parent.name != "end_to_end")  # The longest goes first.
    for item in items:
        is_end_to_end = item.path.parent.name == "end_to_end"
        item.add_marker(pytest.mark.xdist_group("end_to_end" if is_end_to_end else item.path.stem))
        # The slow tests take the place of the others, and an honest job must be seen on both.
        if config.getoption("chain") == "anvil" and item.path.stem == "test_honest_job":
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
