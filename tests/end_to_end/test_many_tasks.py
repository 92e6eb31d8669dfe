"""Long and collaborative jobs on real nodes."""

import pytest

from protocol.receipt import ADAPTER_FILE
from protocol.rules import TRAINERS
from tests.adversaries.conduct import set_conduct
from tests.driver import call, call_json
from tests.end_to_end.network import run
from tests.node.results.samples import stock_adapter

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("more_verifiers")]


def submit(network, out, *flags, status=0):
    network.catch_up(network.home)
    defaults = ("--model", network.model, "--steps", 10, "--lr", 0.01, "--seed", 3, "-y")
    return network.ask("submit", network.examples, *defaults, *flags, "--out", out, status=status)


@pytest.fixture(scope="module")
def partner(network):
    with network.another_node("partner", "--trainer") as status:
        yield status


def test_a_long_job_from_a_given_adapter_has_the_same_bits_on_another_trainer(
    network, partner, tmp_path
):
    given = stock_adapter(tmp_path / "given", network.model)
    flags = ("--from", given, "--rounds", 2)
    first = network.submit("--seed", 3, *flags, "--deny-trainer", partner["address"])
    again = submit(network, tmp_path / "again", *flags, "--allow-trainer", partner["address"])
    first = network.outcome(first)
    network.ask("download", first["job"], "--out", tmp_path / "first")
    network.ask("download", first["job"], "--checkpoint", 1, "--out", tmp_path / "half")
    half = call_json("verify", tmp_path / "half")

    assert (first["planned_rounds"], first["recipe"]["rank"]) == (2, 4)
    assert first["loss_after"] < half["loss_after"] < first["loss_before"]
    assert (half["complete"], half["steps_done"]) == (False, 5)
    assert first["trainer"] != again["trainer"]
    assert len({(tmp_path / x / ADAPTER_FILE).read_bytes() for x in ("first", "again")}) == 1
    assert "the job began with" in call("verify", tmp_path / "first").stdout
    missing = run("download", first["job"], "--checkpoint", 3, "--home", network.home)
    assert "checkpoints 1 to 2" in missing.stderr


@pytest.mark.usefixtures("partner")
def test_a_poisoned_shard_is_left_out_and_the_merge_can_be_repeated(network, tmp_path):
    set_conduct(network.folder, homes={"poisoner": {"training": "PoisonedShard"}})
    network.wait_for_verifiers()
    flags = ("--model", network.model, "--trainers", len(network.state().pool(TRAINERS)) + 1)
    refused = call("submit", network.examples, *flags, "--steps", 4, "-y", "--home", network.home)
    assert "needs as many staked trainers" in refused.stderr
    with network.another_node("poisoner", "--trainer") as poisoner:
        job = submit(network, tmp_path / "out", "--trainers", 3, "--steps", 4)
    found = call_json("verify", tmp_path / "out")
    (left_out,) = (x for x in found["rounds"][0]["shards"] if x["fate"] != "used")

    assert (left_out["fate"], left_out["trainer"]) == ("rejected", poisoner["address"])
    assert (found["merges_repeated"], found["checked_on_chain"]) == (1, True)
    assert len(list((tmp_path / "out" / "contributions").iterdir())) == 2
    assert job["loss_after"] < job["loss_before"]
    assert "left out: its work was not accepted" in call("verify", tmp_path / "out").stdout
