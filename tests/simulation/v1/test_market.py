"""A job that moves on from a stalled trainer, the requester's lists, and open recipes."""

import pytest

from protocol.rules import DEVNET_RULES, TRAINERS
from tests.adversaries.conduct import set_conduct
from tests.driver import call_json, paid
from tests.simulation.devnet import simulated_devnet


@pytest.fixture
def network(dispatcher, examples):
    with simulated_devnet(
        dispatcher, examples, trainers=("trainer", "rival"), rules=DEVNET_RULES
    ) as network:
        network.wait_until(lambda: len(network.state().pool(TRAINERS)) == 2)
        yield network


@pytest.fixture
def stock(network):
    return call_json("status", "--home", network.folder / "trainer")


@pytest.fixture
def rival(network):
    return call_json("status", "--home", network.folder / "rival")


def test_a_stalled_trainer_is_replaced_long_before_its_deadline(network, stock, rival):
    job, task = network.hire_only("rival", stalls=True, no_answer=True)
    network.task_when(job, lambda task: task.challenges)
    job = network.outcome(job)

    (attempt,) = job["attempts"]
    assert (attempt["trainer"], attempt["lapse"]) == (rival["address"], "stalled")
    assert attempt["time"] < task.deadline - task.terms.train_s / 2
    assert (job["verdict"], job["trainer"]) == ("accepted", stock["address"])
    assert paid(job, "requester", "compensation") == job["deposits"][1]["amount_wei"]


def test_a_slow_trainer_that_answers_keeps_its_task(network, rival):
    job, task = network.hire_only("rival", stalls=True)
    network.task_when(job, lambda task: task.challenges)
    assert network.task_when(job, lambda task: not task.cut_s).deadline == task.deadline
    set_conduct(network.folder)
    job = network.outcome(job)

    assert (job["verdict"], job["trainer"], job["attempts"]) == ("accepted", rival["address"], [])


@pytest.mark.parametrize("flag", ["--allow-trainer", "--deny-trainer"])
def test_the_requesters_list_overrules_the_scheduler(network, stock, rival, flag):
    job = network.outcome(network.submit(flag, rival["peer_id"]))

    hired = rival if flag == "--allow-trainer" else stock
    assert [(choice["trainer"], choice["bids"]) for choice in job["choices"]] == [
        (hired["address"], 1)
    ]


def test_an_open_recipe_is_audited_and_paid_as_the_trainer_chose(network, tmp_path):
    flags = ["--steps", 24, "--min-steps", 4, "--min-lr", 1e-5, "--max-lr", 0.01]
    job = network.outcome(network.submit(*flags, "--bonus", "40%", "--target-gain", "3%"))

    assert job["verdict"] == "accepted"
    assert 4 <= job["steps"] == job["steps_done"] < job["bounds"]["max_steps"] == 24
    assert job["recipe"]["learning_rate"] > 1e-4
    assert paid(job, "trainer", "bonus") == paid(job, "trainer", "base") * 2 // 5
    assert network.verify(job, tmp_path)["steps"] == job["steps"]


def test_a_choice_outside_the_bounds_is_rejected(network):
    job = network.submit(
        "--open-recipe", training="TrainingLoop", declares={"chosen_rate_nano": 10**9}
    )
    job = network.outcome(job)

    assert job["outcome"] == "malformed"
    assert "learning rate of 1 is out of bounds" in job["reason"]
