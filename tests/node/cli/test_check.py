import csv
import json
import shutil
import subprocess
import sys

import pytest
import transformers  # noqa: F401  # Before the command runs here, or it would hide torch.
from click.testing import CliRunner

from bootstrap.network_file import NetworkFile
from node.cli.check import check
from node.models import metadata
from protocol import pay
from protocol.errors import UserError
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from protocol.v1 import pay as pay_v1
from tests.tiny import write_examples
from tests.workbench import Workbench

PAIRS = [(f"Where is cat {number}?", "At home.") for number in range(5)]


def save(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def pairs(prompt="prompt", completion="completion"):
    return [{prompt: question, completion: answer} for question, answer in PAIRS]


@pytest.fixture
def run(llama, tmp_path):
    def run(path, *flags, model=llama, colour=False):
        arguments = [path, "--model", model, "--home", tmp_path / "home", *flags]
        result = CliRunner().invoke(
            check, map(str, arguments), color=colour, catch_exceptions=False, env={"NO_COLOR": None}
        )
        return json.loads(result.stdout) if "--json" in flags else result.stdout

    return run


def test_equal_rows_have_one_hash_whatever_their_shape_or_format(run, tmp_path):
    def content_hash(path, *flags):
        return run(path, "--json", *flags)["content_hash"]

    clean = save(tmp_path / "a.jsonl", pairs())
    with (tmp_path / "b.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("Ask", "Reply"), *PAIRS])
    (tmp_path / "c.json").write_text(json.dumps(pairs("instruction", "output"), indent=1))
    expected = content_hash(clean)
    columns = "--prompt-column", "ask", "--completion-column", "reply"
    assert content_hash(tmp_path / "b.csv", *columns) == expected
    assert content_hash(tmp_path / "c.json") == expected
    assert content_hash(clean, "--train-on-prompt") != expected  # Only the labels differ.
    edited = [*pairs()[:4], {"prompt": "Where is cat 5?", "completion": "At home."}]
    assert content_hash(save(clean, edited)) != expected


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_rows_the_work_and_the_price_are_those_of_the_job(run, family, request, tmp_path):
    model, path = request.getfixturevalue(family), write_examples(tmp_path / "a.jsonl", 40)
    network = NetworkFile(1, "", 1, "0x" + "1" * 40, 0, bytes(32), False, (), DEVNET_TARIFF)
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "network.toml").write_text(network.to_toml())

    found = run(path, "--json", "--epochs", 3, "--batch-size", 4, "--max-length", 20, model=model)
    spec = Workbench(tmp_path, model, path, epochs=3, batch_size=4, max_length=20).spec

    assert (found["rows"], found["tokens"]) == (spec.data.rows, spec.data.tokens)
    assert found["work"] == {
        "steps": 29,
        "batch_size": 4,
        "held_out_rows": 2,
        "training_tokens": pay.training_tokens(spec),
        "estimate_wei": pay_v1.estimate(spec, DEVNET_TARIFF, DEVNET_RULES).total_wei,
    }


def test_dropped_rows_are_counted_with_their_reasons(run, tmp_path):
    rows = [*pairs(), {"prompt": "a", "completion": None}, {"prompt": "a" * 99, "completion": "b"}]
    path = save(tmp_path / "a.jsonl", rows)
    with pytest.raises(UserError, match='line 6: "completion" is null'):
        run(path)
    found = run(path, "--skip-bad-rows", "--max-length", 64, "--json")
    assert (found["shape"], found["rows"], found["dropped"]) == ("prompt/completion", 5, 2)
    assert found["dropped_by_reason"] == {"null value": 1, "prompt fills the maximum length": 1}
    assert found["labelled_tokens"] == 5 * len(["A", "t", " home", ".", "</s>"])
    assert found["work"]["estimate_wei"] is None
    text = " ".join(run(path, "--skip-bad-rows").split())
    assert f'1 dropped: null value; the first is {path} line 6: "completion" is null' in text
    assert not (tmp_path / "home").exists()


def test_the_preview_marks_the_labels_and_the_files_text_stays_text(run, tmp_path):
    row = {"prompt": "\x1b[2J«a»\nRows 9", "completion": "[red]é\u202e\r"}
    path = save(tmp_path / "a.jsonl", [row, *pairs()])
    plain = run(path, "--preview", 1)
    assert plain.splitlines()[1:6] == [
        "  | <s><|user|>",
        r"  | \x1b[2J\xaba\xbb",
        "  | Rows 9</s>",
        "  | <|assistant|>",
        r"  | «[red]é\u202e\r</s>»",
    ]
    assert "Row 2" not in plain
    coloured = run(path, colour=True)
    assert "\x1b[32m«At home.</s>»\x1b[0m" in coloured
    assert "\x1b[2J" not in coloured


@pytest.mark.parametrize(("copies", "cause"), [(1, "gives only 1 row"), (8, "are the same row")])
def test_rows_that_make_no_job_are_shown_with_the_jobs_refusal(run, llama, tmp_path, copies, cause):
    path = save(tmp_path / "a.jsonl", pairs()[:1] * copies)
    found = run(path, "--json")
    assert (found["rows"], found["work"]) == (copies, None)
    with pytest.raises(UserError, match=cause) as caught:
        Workbench(tmp_path, llama, path)
    assert found["obstacle"] == str(caught.value)


@pytest.mark.parametrize(
    ("model", "cause"), [("./no/such/model", "no such folder"), (".", "no config.json")]
)
def test_a_model_that_is_not_there_is_named(run, examples, model, cause):
    with pytest.raises(UserError, match=cause):
        run(examples, model=model)


def test_only_the_tokenizer_and_the_config_are_fetched(llama, monkeypatch):
    fetched, names = [], {path.name for path in llama.iterdir()}
    monkeypatch.setattr("node.models.hub._list_files", lambda name, revision: ("0" * 40, names))
    monkeypatch.setattr(
        "node.models.hub._download", lambda *asked: fetched.append(asked[2]) or llama
    )
    assert metadata.load_metadata("some/model").positions == 256
    assert set(fetched) == names - {"model.safetensors"}


@pytest.mark.full
def test_the_command_needs_neither_weights_nor_torch(llama, examples, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("model.*"))
    arguments = ["check", examples, "--model", model, "--home", tmp_path / "home", "--json"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "node", *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    assert json.loads(done.stdout)["rows"] == 100
    assert " transformers.utils" in done.stderr
    assert " torch.nn" not in done.stderr
    assert all(line.startswith("import time:") for line in done.stderr.splitlines())
