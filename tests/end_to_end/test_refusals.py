"""What cannot work is refused with its cause, before any money moves."""

import pytest

from tests.driver import call_json, paid
from tests.end_to_end.network import run, run_json


@pytest.fixture
def refusal(network):
    def submit(data, model, *flags):
        posted = set(network.state().tasks)
        error = network.ask("submit", data, "--model", model, *flags, status=1)["error"]
        assert set(network.state().tasks) == posted
        assert not [job for job in network.ask("jobs")["jobs"] if job["state"] == "running"]
        return error

    return submit


def test_a_missing_file(refusal, llama, tmp_path):
    assert "absent.jsonl" in refusal(tmp_path / "absent.jsonl", llama, "-y")


def test_a_bad_row_is_named_by_its_line(refusal, llama, examples, tmp_path):
    (tmp_path / "bad.jsonl").write_text(
        examples.read_text() + '{"prompt": "a", "completion": {}}\n'
    )
    assert "bad.jsonl line 101" in refusal(tmp_path / "bad.jsonl", llama, "-y")


def test_too_few_rows_to_hold_any_out(refusal, llama, examples, tmp_path):
    (tmp_path / "one.jsonl").write_text(examples.read_text().splitlines()[0])
    assert "A job needs at least 2" in refusal(tmp_path / "one.jsonl", llama, "-y")


def test_an_unknown_model(refusal, examples):
    assert "nobody/no-such-model: no such folder" in refusal(examples, "nobody/no-such-model", "-y")


def test_too_small_a_budget(refusal, examples, llama):
    assert "0.001 is too small" in refusal(examples, llama, "--budget", "0.001")


def test_a_budget_beyond_the_balance(refusal, examples, llama):
    assert "Send funds to 0x" in refusal(examples, llama, "--budget", "1000000")


def test_too_few_verifiers(refusal, examples, gpt2):
    assert "Too few verifiers" in refusal(examples, gpt2, "-y")


def test_an_unknown_layer(refusal, examples, llama):
    assert "from down_proj" in refusal(examples, llama, "-y", "--target-modules", "query")


def test_a_setting_out_of_range(examples, llama):
    error = run_json("submit", examples, "--model", llama, "--lr", 11, status=2)["error"]
    assert "--lr" in error and "0<x<=10" in error


def test_spending_needs_consent(refusal, examples, llama):
    assert "Pass -y or --budget" in refusal(examples, llama)


def test_a_home_with_no_node(examples, llama, tmp_path):
    error = run_json("submit", examples, "--model", llama, "--home", tmp_path, status=1)["error"]
    assert "No node is running" in error


def test_a_second_node_in_one_home(network):
    assert "Another node is running" in run("node", "--home", network.home).stderr
    assert network.ask("status")["roles"] == ["requester"]


def test_a_job_that_nobody_takes_can_be_cancelled_for_a_full_refund(network):
    job = network.submit(no_bids=True)
    run_json("cancel", job["job"], "--home", network.home)
    job = network.outcome(job)

    assert job["verdict"] == "cancelled"
    assert job["job"] in run("jobs", "--home", network.home).stdout
    assert paid(job, "requester", "refund") == job["budget_wei"]


def test_a_missing_gpu_stops_a_node_before_it_joins(network, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    flags = ["--verifier", "--device", "cuda", "--bootstrap", network.file.bootstrap[0]]
    assert "finds no CUDA device" in run("node", "--home", tmp_path, *flags).stderr
    assert not (tmp_path / "network.toml").exists()


def test_a_list_that_nobody_can_meet_is_refused_before_any_money_moves(network):
    verifier = call_json("status", "--home", network.folder / "verifier-1")["address"]
    submit = ["submit", network.examples, "--model", network.model, "-y", "--allow-trainer"]

    assert "is running with a stake" in network.ask(*submit, verifier, status=1)["error"]
    assert "No peer on this network" in network.ask(*submit, "0x" + "12" * 20, status=1)["error"]
