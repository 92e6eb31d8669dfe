"""The official client, unchanged, against a real node."""

from pathlib import Path

import openai
import pytest

from protocol.money import COIN
from protocol.receipt import ADAPTER_FILE
from tests.adversaries.conduct import set_conduct
from tests.chains import wait_until
from tests.driver import call, call_json
from tests.end_to_end.network import TIMEOUT_S
from tests.node.api.served import IGNORE_DEPRECATION
from tests.tiny import write_examples

pytestmark = IGNORE_DEPRECATION


@pytest.fixture(scope="module")
def client(network):
    node = network.ask("status")
    with openai.OpenAI(
        base_url=node["api_url"] + "/v1",
        api_key=Path(node["api_token_file"]).read_text(),
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    ) as client:
        yield client


def ended(client, job):
    def has_ended():
        latest = client.fine_tuning.jobs.retrieve(job.id)
        return latest.finished_at and latest

    return wait_until(has_ended, TIMEOUT_S, poll_s=0.5)


@pytest.fixture(scope="module")
def job(network, client, tmp_path_factory):
    set_conduct(network.folder)
    network.wait_for_verifiers()
    own_rows = write_examples(tmp_path_factory.mktemp("own") / "own.jsonl", 8, seed=1)
    training, validation = (
        client.files.create(file=path, purpose="fine-tune") for path in (network.examples, own_rows)
    )
    chosen = {"n_epochs": 1, "batch_size": 10, "learning_rate_multiplier": 50}
    made = client.fine_tuning.jobs.create(
        model=str(network.model),
        training_file=client.files.wait_for_processing(training.id).id,
        validation_file=validation.id,
        method={"type": "supervised", "supervised": {"hyperparameters": chosen}},
        seed=0,
        extra_body={"peertune": {"rounds": 2}},
    )
    assert made.status == "validating_files"
    return ended(client, made)


def test_the_result_files_are_an_adapter_that_verifies(network, client, job, tmp_path):
    assert job.status == "succeeded", job.error
    files = [client.files.retrieve(each) for each in job.result_files]
    assert files[0].filename == ADAPTER_FILE
    for file in files:
        client.files.content(file.id).write_to_file(tmp_path / file.filename)
    assert call("verify", tmp_path).returncode == 0
    summary = network.ask("status", job.peertune_job)
    assert (summary["recipe"]["batch_size"], summary["tokens"]) == (10, job.trained_tokens)
    assert summary["recipe"]["learning_rate"] == pytest.approx(0.01)


def test_each_accepted_task_is_a_checkpoint_whose_files_verify(client, job, tmp_path):
    last, first = client.fine_tuning.jobs.checkpoints.list(job.id, limit=1)
    assert (first.step_number, last.step_number) == (5, 10)
    assert last.metrics.valid_loss < first.metrics.valid_loss
    for file in map(client.files.retrieve, first.result_files):
        client.files.content(file.id).write_to_file(tmp_path / file.filename)
    assert call_json("verify", tmp_path)["steps_done"] == 5
    adapters = (client.files.content(x.result_files[0]).read() for x in (last, job))
    assert next(adapters) == next(adapters)
    with pytest.raises(openai.NotFoundError):
        client.files.retrieve(first.result_files[0].replace("checkpoint-1", "checkpoint-3"))


def test_the_events_hold_the_losses(client, job):
    events = client.fine_tuning.jobs.list_events(job.id, limit=5)
    valid, *steps = [event.data for event in events if event.type == "metrics"]
    assert valid["full_valid_loss"] < valid["base_valid_loss"]
    assert steps[0]["train_loss"] < steps[-1]["train_loss"]


def test_a_bad_row_and_a_budget_over_the_cap_fail_before_any_spending(network, client, job):
    tasks = len(network.state().tasks)
    bad = client.files.create(file=("my rows.jsonl", b'{"prompt": "a"\n'), purpose="fine-tune")
    made = client.fine_tuning.jobs.create(model=job.model, training_file=bad.id)
    error = ended(client, made).error
    assert error.code == "invalid_training_file"
    assert error.message.startswith("my rows.jsonl")
    lavish = {"peertune": {"budget_wei": network.rules.stake_wei + COIN}}
    made = client.fine_tuning.jobs.create(
        model=job.model, training_file=job.training_file, extra_body=lavish
    )
    assert "--api-job-cap" in ended(client, made).error.message
    assert len(network.state().tasks) == tasks
