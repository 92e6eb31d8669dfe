"""Trainers that vanish or cheat, among real nodes. Other cheats run in `tests/simulation/`."""

import subprocess

import pytest

from protocol.ledger import Phase
from tests.driver import call, call_json, paid
from tests.end_to_end.network import PEERTUNE, run, run_json, status_when_ready


def test_a_newcomer_that_vanishes_times_out_and_the_task_is_offered_again(network, tmp_path):
    home = tmp_path / "newcomer"
    flags = ["--trainer", "--price", "0", "--model", network.model, "--home", home]
    command = [PEERTUNE, "node", "--bootstrap", network.file.bootstrap[0], "--supervised", *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as newcomer:
        address = status_when_ready(home)["address"]
        # It takes the newcomer's worker seconds to start, and this many steps take more.
        job = network.submit("--steps", 100, "--attempts", 2, no_bids=True)
        task = network.task_when(job, lambda task: task.phase == Phase.TRAINING)
        newcomer.kill()
    (network.folder / "conduct.json").unlink()
    network.pass_time(task.deadline)
    network.pass_time(network.task_when(job, lambda task: task.timer.is_extended).deadline)
    job = network.outcome(job)

    assert [(each["trainer"], each["lapse"]) for each in job["attempts"]] == [
        (address, "timed_out")
    ]
    assert job["verdict"] == "accepted"
    assert job["trainer"] != address
    assert paid(job, "nobody", "burn") == task.price_wei
    assert "missed its deadline" in run("logs", job["job"], "--home", network.home).stdout


@pytest.fixture
def rival(network):
    with network.another_node("rival", "--trainer", "--min-bid", "0.0021") as status:
        yield status


def evidence_on(address, home):
    found = call_json("reputation", address, "--home", home)["evidence"]
    return {(each["task"], each["conduct"], each["own"], each["weight"] > 0.9) for each in found}


def test_a_rejected_job_is_posted_again_and_everyone_learns_of_it(network, rival, tmp_path):
    stock = call_json("status", "--home", network.folder / "trainer")
    first, task = network.hire_only("rival", training="SwappedAdapter")
    job = network.outcome(first)

    (earlier,) = job["earlier_tasks"]
    assert task.price_wei == 21 * 10**14
    assert (earlier["task"], earlier["outcome"]) == (first["task"], "forged")
    assert (job["verdict"], job["budget_wei"]) == ("accepted", first["budget_wei"])
    assert [choice["trainer"] for choice in job["choices"]] == [rival["address"], stock["address"]]
    assert "It was the only bidder" in call("status", job["job"], "--home", network.home).stdout
    network.ask("download", job["job"], "--out", tmp_path)
    for flags in ([], ["--offline"]):
        assert call_json("verify", tmp_path, *flags)["earlier_tasks"][0]["outcome"] == "forged"

    rejected = (first["task"], "rejected")
    assert (*rejected, True, True) in evidence_on(rival["peer_id"], network.home)
    heard = (*rejected, False, True)
    network.wait_until(
        lambda: heard in evidence_on(rival["address"], network.folder / "verifier-1")
    )
    with network.another_node("latecomer"):
        late = network.folder / "latecomer"
        network.wait_until(lambda: heard in evidence_on(rival["address"][:10], late))
        listed = {each["address"]: each for each in run_json("reputation", "--home", late)["peers"]}
    assert listed[rival["address"]]["score"] < 0.5
