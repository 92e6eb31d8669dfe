import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from msgspec.structs import replace
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from node.data.prepare import prepare
from node.jobs.events import JobEvent
from node.jobs.records import JobState
from node.results.metrics import json_file, metrics_of
from node.results.model_card import model_card
from node.results.read import read_receipt
from node.results.verify import verify_folder
from node.store.home import Home
from node.worker.handlers import evaluate
from node.worker.messages import Evaluate
from protocol.errors import LocalError, UserError
from protocol.hashing import content_hash
from protocol.job_plan import JobPlan
from protocol.receipt import FileHash, ReceiptError
from protocol.rules import DEVNET_RULES
from protocol.votes import Verdict
from tests.driver import call_json
from tests.node.jobs.samples import changed
from tests.node.results.samples import Requesting
from tests.protocol.test_receipt import REQUESTER
from tests.tiny import make_tiny_llama, write_examples

FILES = [
    "README.md",
    "adapter_config.json",
    "adapter_model.safetensors",
    "chat_template.jinja",
    "metrics.json",
    "receipt.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def own_rows(tmp_path_factory):
    """Of unlike lengths, so that a mean of rows or of parts differs from the mean of tokens."""
    rows = ({"prompt": f"Say {n}", "completion": "safe and sound " * n} for n in range(1, 8))
    return write_rows(tmp_path_factory.mktemp("secret-place") / "own.jsonl", *rows)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, llama, examples, own_rows):
    node = Requesting(tmp_path_factory.mktemp("home"), llama)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluate, "PART_TOKENS", 60)
        job = node.quote(examples, eval_file=own_rows)
    assert len(list(node.home.job_folder(job.id).glob("eval_rows/*"))) > 1
    for step in (1, 2):
        node.role.jobs.add_event(job.id, JobEvent(f"0 step 0 {step}", "", step, 6.0 - step))
    return node.collect(job)


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[1], tmp_path / "copy")


@pytest.fixture
def node(tmp_path, llama):
    return Requesting(tmp_path / "home", llama)


def verify(folder):
    return verify_folder(folder, Home(folder / "no-home"), None, offline=True)


def test_the_folder_is_flat_and_the_receipt_covers_all_of_it(finished):
    _, folder = finished
    assert sorted(path.name for path in folder.iterdir()) == FILES
    assert sorted([*verify(folder)["files"], "receipt.json"]) == FILES
    assert [path.name for path in folder.parent.iterdir()] == ["result"]


@pytest.mark.parametrize("name", [name for name in FILES if name != "receipt.json"])
def test_verify_names_a_changed_or_missing_file(name, copy):
    (copy / name).write_bytes((copy / name).read_bytes() + b" ")
    with pytest.raises(ReceiptError, match=f"{name} has been changed"):
        verify(copy)
    (copy / name).unlink()
    with pytest.raises(ReceiptError, match=f"{name} is missing"):
        verify(copy)


def test_verify_minds_an_added_file_only_if_it_would_be_loaded(copy):
    (copy / "notes.txt").write_text("mine")
    assert verify(copy)["valid"]
    (copy / "special_tokens_map.json").write_text("{}")
    with pytest.raises(ReceiptError, match=r"special_tokens_map\.json is not in the receipt"):
        verify(copy)


def test_a_float32_result_says_why_it_cannot_be_replayed(copy, examples):
    found = call_json("verify", copy, "--offline", "--replay", examples, status=1)
    assert "cannot be replayed: it was trained in float32" in found["error"]
    assert "--replay" not in (copy / "README.md").read_text()


def test_verify_does_not_read_a_file_that_is_far_too_large(copy):
    os.truncate(copy / "tokenizer.json", 2**30)
    with pytest.raises(ReceiptError, match=r"tokenizer\.json is larger than any file"):
        verify(copy)


def test_a_requester_cannot_sign_for_better_held_out_losses(copy):
    metrics = json.loads((copy / "metrics.json").read_text())
    metrics["held_out"]["loss_after"] = 0.1
    (copy / "metrics.json").write_bytes(json_file(metrics))
    receipt = read_receipt(copy)
    files = [FileHash(x.name, content_hash((copy / x.name).read_bytes())) for x in receipt.files]
    receipt = replace(receipt, files=tuple(files)).signed(REQUESTER)
    (copy / "receipt.json").write_bytes(receipt.to_bytes())
    with pytest.raises(ReceiptError, match="that the verifiers found"):
        verify(copy)


def test_metrics_hold_all_three_losses(finished):
    job, folder = finished
    found = job.result.evaluation
    assert json.loads((folder / "metrics.json").read_text()) == {
        "version": 1,
        "shape": "prompt/completion",
        "steps": 10,
        "held_out": {"rows": 5, "loss_before": 2.0, "loss_after": 1.89},
        "eval_file": {"rows": 7, "loss_before": found.loss_before, "loss_after": found.loss_after},
        "training_loss": [{"step": 1, "loss": 5.0}, {"step": 2, "loss": 4.0}],
    }


def history_in(folder):
    return read_receipt(folder).history


def test_the_curve_is_that_of_the_trainers_who_delivered(finished):
    steps = [JobEvent("", "", step, 1.0) for step in (1, 2, 3, 5, 6)]
    steps += [
        JobEvent("", "", resumes_from=2),
        *(JobEvent("", "", step, 2.0) for step in (4, 3, 11)),
    ]
    curve = metrics_of(finished[0], history_in(finished[1]), steps)["training_loss"]
    assert [(x["step"], x["loss"]) for x in curve] == [(1, 1), (2, 1), (3, 2), (4, 2)]


def test_stock_peft_shows_the_eval_files_losses(finished, llama, own_rows):
    job, folder = finished
    rows = prepare(Path(own_rows), AutoTokenizer.from_pretrained(folder), max_length=256).rows
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), folder)

    def loss():
        total = 0
        for row in rows:
            tokens = torch.tensor([row.tokens.tolist()])
            labels = tokens.masked_fill(~torch.tensor(row.labelled), -100)
            total += model(tokens, labels=labels).loss.item() * row.labelled.sum()
        return total / sum(row.labelled.sum() for row in rows)

    assert abs(job.result.evaluation.loss_after - job.result.evaluation.loss_before) > 0.01
    assert loss() == pytest.approx(job.result.evaluation.loss_after, abs=1e-4)
    with model.disable_adapter():
        assert loss() == pytest.approx(job.result.evaluation.loss_before, abs=1e-4)


def test_the_card_gives_the_facts_and_no_paths(finished, tmp_path_factory):
    job, folder = finished
    card = (folder / "README.md").read_text()
    for fact in (
        "| 5 | 2.0000 | 1.8900 |",
        f"| 7 | {job.result.evaluation.loss_before:.4f} | {job.result.evaluation.loss_after:.4f} |",
        "| Rank, alpha | 16, 32 |",
        "3 of 10 steps were recomputed",
        "Poison",
        "<s><|user|>\n{prompt}</s>\n<|assistant|>\n",
    ):
        assert fact in card
    assert ModelCard(card).data.base_model is None
    for name in set(FILES) - {"adapter_config.json"}:
        assert str(tmp_path_factory.getbasetemp()).encode() not in (folder / name).read_bytes()


def test_the_cards_front_matter_names_a_hub_base(finished):
    job, history = finished[0], history_in(finished[1])
    pin = replace(job.spec.model, hub_name="org/1.5", revision="a" * 40)
    job = changed(job, plan=JobPlan(replace(job.spec, model=pin)))
    card = model_card(job, history, metrics_of(job, history, []), DEVNET_RULES)
    data = ModelCard(card).data
    assert (data.base_model, data.library_name) == ("org/1.5", "peft")
    assert f'from_pretrained("org/1.5", revision="{"a" * 40}")' in card


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_the_cards_code_runs_and_prompts_as_the_rows_did(model, request, tmp_path, monkeypatch):
    base = request.getfixturevalue(model)
    rows = [{"question": f"Your prompt{' again' * n}", "answer": "The cat"} for n in range(8)]
    data_file = write_rows(tmp_path / "rows.jsonl", *rows)
    node = Requesting(tmp_path / "home", base)
    _, folder = node.collect(node.quote(data_file))
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    monkeypatch.chdir(folder)
    names = {}
    exec(code.replace("path/to/base-model", str(base)).replace("tokens=64", "tokens=2"), names)

    row = prepare(Path(data_file), AutoTokenizer.from_pretrained(base), max_length=256).rows[0]
    assert names["inputs"]["input_ids"][0].tolist() == row.tokens[~row.labelled].tolist()


def test_a_rejected_job_gives_the_receipt_alone(node, examples, own_rows):
    job, folder = node.collect(node.quote(examples, eval_file=own_rows), outcome=Verdict.FORGED)
    assert [path.name for path in folder.iterdir()] == ["receipt.json"]
    assert (read_receipt(folder).files, job.result.evaluation) == ((), None)


def test_an_eval_file_changes_neither_the_rows_nor_the_price(node, examples, own_rows):
    plain, with_own = node.quote(examples), node.quote(examples, eval_file=own_rows)
    assert with_own.quote.budget_wei == plain.quote.budget_wei
    assert replace(with_own.spec, job=plain.spec.job) == plain.spec
    assert not any("also in the training" in note for note in with_own.quote.notes)


def test_eval_prompts_that_are_trained_on_are_noted(node, tmp_path):
    rows = [{"ask": f"Where is {n}?", "say": "Here."} for n in range(20)]
    own = [{"ask": " WHERE  is 3?", "say": "There."}, {"ask": "Where is 99?", "say": "Here."}]
    job = node.quote(
        write_rows(tmp_path / "rows.jsonl", *rows),
        eval_file=write_rows(tmp_path / "own.jsonl", *own),
        prompt_column="ask",
        completion_column="say",
    )
    assert any("also in the training data: 1 of 2" in note for note in job.quote.notes)


GOOD = {"prompt": "Where?", "completion": "Here."}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (None, r"own\.jsonl: no such file"),
        ([], r"own\.jsonl.* empty"),
        ([GOOD, GOOD | {"completion": None}], r"own\.jsonl line 2"),
        ([GOOD | {"prompt": "x y " * 300}], r"own\.jsonl: every prompt fills"),
        ([GOOD] * 4, r"own\.jsonl has more than 3 rows"),
    ],
)
def test_a_bad_eval_file_is_refused_at_the_quote(rows, message, node, examples, monkeypatch):
    monkeypatch.setattr(evaluate, "MAX_EVAL_ROWS", 3)
    path = node.home.path / "own.jsonl"
    if rows is not None:
        write_rows(path, *rows)
    with pytest.raises(UserError, match=message):
        node.quote(examples, eval_file=str(path))
    assert not node.role.jobs.all()
    assert not list(node.home.path.glob("jobs/*"))


@pytest.mark.parametrize("cause", ["lack of memory", "has changed", "are missing", "cancelled"])
def test_the_adapter_is_delivered_when_the_evaluation_fails(cause, tmp_path, llama, examples):
    node = Requesting(tmp_path / "home", shutil.copytree(llama, tmp_path / "model"))
    job = node.quote(examples, eval_file=str(write_examples(tmp_path / "own.jsonl", 3)))

    def killed(order, _answer):
        assert isinstance(order, Evaluate)
        raise LocalError("The worker was killed, perhaps for lack of memory.")

    if cause == "lack of memory":
        node.worker.run = killed
    elif cause == "has changed":
        make_tiny_llama(node.model, seed=1)
    elif cause == "are missing":
        shutil.rmtree(node.home.job_folder(job.id) / "eval_rows")
    job, folder = node.collect(job, JobState.CANCELLING if cause == "cancelled" else job.state)

    assert (job.state, job.result.evaluation) == (JobState.FINISHED, None)
    assert cause in job.result.why_not_evaluated
    assert cause in node.role.jobs.events(job.id)[-1].text
    assert verify(folder)["verdict"] == "accepted"
    assert "could not be measured" in (folder / "README.md").read_text()
