"""Exact jobs on the market: who takes part, what is caught, and when float32 is used instead."""

from functools import partial

import pytest

from protocol.identity import Keys
from protocol.ledger import Phase
from protocol.rules import DEVNET_RULES
from protocol.votes import Reason, Verdict
from tests.driver import call, judgements, paid
from tests.simulation.devnet import simulated_devnet

FAULTY = {"has_faulty_kernels": True}


@pytest.fixture
def devnet(dispatcher, examples):
    return partial(simulated_devnet, dispatcher, examples, rules=DEVNET_RULES)


def task_of(network, job):
    return network.state().tasks[bytes.fromhex(job["task"][2:])]


def test_a_default_job_is_exact_and_its_ballots_are_identical(network, tmp_path):
    job = network.outcome(network.submit("--recheck", "--eval-file", network.examples))
    task = task_of(network, job)

    assert (job["verdict"], job["appeals"], job["precision"]) == ("accepted", [], "exact")
    assert (task.terms.pool, task.terms.half_precision) == (network.pools["exact"], False)
    assert len(task.checks[0].ballots) == 3 and len(set(task.checks[0].ballots)) == 1
    assert job["evaluation"]["loss_after"] < job["evaluation"]["loss_before"]
    assert network.verify(job, tmp_path)["checked_on_chain"]
    said = "The precision is exact, because the model and the network allow it."
    lines = network.ask("logs", job["job"])["lines"]
    assert (lines[0]["kind"], lines[0]["text"]) == ("precision", said)
    assert "no_recheck" not in [line["kind"] for line in lines]
    assert said in (tmp_path / "README.md").read_text()


def test_one_flipped_bit_costs_the_bond_and_those_who_pass_it_their_stakes(network):
    job = network.outcome(network.submit(training="FlippedBit", seats=["accept", "accept"]))

    assert (job["precision"], job["outcome"]) == ("exact", "forged")
    assert paid(job, "trainer", "base", "bonus", "bond") == 0
    assert paid(job, "requester", "refund") == job["budget_wei"]
    assert judgements(job) == ["lied", "lied"] + ["paid"] * 5
    network.wait_for_verifiers()  # The liars have staked again, and paid for it in that pool alone.
    liar = job["votes"][0]["verifier"]
    assert network.joins(liar) == {network.pools["ordinary"]: 1, network.pools["exact"]: 2}


def test_unproved_trainers_never_bid_on_exact_work_and_still_get_float32(devnet):
    changes = {"faulty": FAULTY, "declining": {"exact": False}}
    with devnet(("trainer", *changes), changes) as network:
        exact = network.outcome(network.submit("--precision", "exact"))
        usual = network.outcome(network.submit(homes={"trainer": {"no_bids": True}}))

        assert (exact["precision"], exact["verdict"]) == ("exact", "accepted")
        assert [(x["trainer"], x["bids"]) for x in exact["choices"]] == [
            (Keys(b"trainer").address, 1)
        ]
        assert (usual["precision"], usual["verdict"]) == ("float32", "accepted")
        assert usual["why_precision"] == "exact arithmetic is offered by only 1 of 3 trainers asked"
        assert usual["choices"][0]["bids"] == 2


def test_unproved_verifiers_take_no_exact_seat_and_the_job_says_so(devnet):
    changes = {f"verifier-{n}": FAULTY for n in (1, 2, 3)} | {
        f"verifier-{n}": {"exact": False} for n in (4, 5)
    }
    with devnet(changes=changes) as network:
        network.exact_verifiers = 2
        job = network.outcome(network.submit())
        submit = ("submit", network.examples, "--model", network.model, "--home", network.home)
        refused = call(*submit, "-y", "--precision", "exact")

        why = "too few verifiers of the model have proved exact arithmetic: 2, and a task needs 3"
        assert (job["verdict"], job["precision"], job["why_precision"]) == (
            "accepted",
            "float32",
            why,
        )
        assert refused.returncode == 1 and why in " ".join(refused.stderr.split())
        assert len(network.state().tasks) == 1
        assert network.seats() == {"ordinary": 7, "exact": 2}


def test_a_verifier_that_comes_back_unproved_abstains_and_leaves_only_its_exact_seat(network):
    job = network.submit(seats=["absent"])
    task = network.task_when(job, lambda task: task.phase == Phase.CHECKING and task.verifiers)
    holder = task.checks[0].seats[0].holder
    network.restart(holder, has_faulty_kernels=True)
    job = network.outcome(job)

    ballot = task_of(network, job).checks[0].seats[0].ballot
    assert (ballot.verdict, ballot.reason) == (Verdict.UNDECIDED, Reason.OWN_FAILURE)
    assert (job["verdict"], judgements(job)) == ("accepted", ["unpaid", "paid", "paid"])
    seated = {name: holder in network.state().pool(pool) for name, pool in network.pools.items()}
    assert seated == {"ordinary": True, "exact": False}
