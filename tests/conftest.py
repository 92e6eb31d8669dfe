import pytest

from tests.tiny import make_tiny_gpt2, make_tiny_llama, write_examples


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In parallel, a file's tests share its fixtures, and all end-to-end tests one network."""
    items.sort(key=lambda item: item.path.parent.name != "end_to_end")  # The longest goes first.
    for item in items:
        is_end_to_end = item.path.parent.name == "end_to_end"
        item.add_marker(pytest.mark.xdist_group("end_to_end" if is_end_to_end else item.path.stem))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return make_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return make_tiny_gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    return write_examples(tmp_path_factory.mktemp("data") / "examples.jsonl", 100)
