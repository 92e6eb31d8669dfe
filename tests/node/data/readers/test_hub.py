"""The real `datasets` library loads a local folder in place of the Hub, which is never asked."""

import json
import sys
from types import SimpleNamespace

import pytest

from node.data.readers import limits
from node.data.readers.hub import fetch_dataset
from protocol.errors import UserError
from tests.node.data.reading import examples, pair

CARD = """---
configs:
- config_name: one
  data_files: one.jsonl
- config_name: two
  data_files: two.jsonl
---
"""


def chat(answer):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": answer}]
    return json.dumps({"messages": messages})


def failure(name="acme/chat", **options):
    with pytest.raises(UserError) as caught:
        fetch_dataset(name, **options)
    return str(caught.value)


@pytest.fixture
def hub(tmp_path, monkeypatch, save):
    import datasets

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return lambda name, content: save(content, f"acme/chat/{name}")


@pytest.mark.full
def test_one_split_is_saved_and_never_changed_by_a_later_fetch(hub):
    hub("train.jsonl", chat("007"))
    hub("test.jsonl", chat("held out"))
    first = fetch_dataset("acme/chat")
    assert examples(fetch_dataset("acme/chat", split="test")) == [pair("a", "held out")]
    assert '--split: "train", "test"' in failure(split="dev")
    hub("train.jsonl", chat("changed"))
    assert examples(fetch_dataset("hf://datasets/acme/chat")) == [pair("a", "changed")]
    assert examples(first) == [pair("a", "007")]


@pytest.mark.full
def test_a_configuration_must_be_chosen(hub):
    hub("README.md", CARD)
    hub("one.jsonl", chat("1"))
    hub("two.jsonl", chat("2"))
    assert "--subset" in failure()
    assert "'one', 'two'" in failure(config="three")
    assert examples(fetch_dataset("acme/chat", config="two")) == [pair("a", "2")]


@pytest.mark.full
def test_a_loading_script_is_not_run(hub, tmp_path):
    hub("chat.py", "open('ran', 'w')")
    assert "never run" in failure()
    assert not (tmp_path / "ran").exists()


@pytest.mark.full
def test_a_data_set_over_a_limit_leaves_no_file(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 1)
    hub("train.jsonl", chat("1") + "\n" + chat("2"))
    assert "more than 1 rows" in failure()
    assert not list((tmp_path / "cache" / "peertune").iterdir())


@pytest.mark.parametrize(
    ("error", "advice"),
    [(FileNotFoundError("gone"), "hf auth login"), (ConnectionError("down"), "cannot be reached")],
)
def test_the_hub_s_refusals_are_explained(monkeypatch, error, advice):
    def load_dataset(*_, **__):
        raise error

    library = SimpleNamespace(__version__="4.0.0", load_dataset=load_dataset)
    monkeypatch.setitem(sys.modules, "datasets", library)
    assert advice in failure()


@pytest.mark.parametrize("library", [None, SimpleNamespace(__version__="3.6.0")])
def test_a_missing_or_old_extra_is_named(monkeypatch, library):
    monkeypatch.setitem(sys.modules, "datasets", library)
    assert "pip install 'peertune[datasets]'" in failure()


@pytest.mark.parametrize("name", ["csv", "data/train.jsonl", "a/b/c", "../a"])
def test_a_mistyped_path_is_not_sent_to_the_hub(monkeypatch, name):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert "OWNER/NAME" in failure(name)
