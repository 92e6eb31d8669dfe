"""Commits, reveals and their deadlines."""

import pytest
from msgspec.structs import replace

from protocol.ledger import CheckPhase
from protocol.task import task_id
from protocol.v1.deadlines import DeadlineCall, due_calls
from protocol.votes import MAX_DISTANCE, Verdict, vote_commitment
from tests.contracts.ballots import ACCEPT, FORGED
from tests.contracts.job import FEE, SALT, Job
from tests.contracts.network import ON_BOTH_EVMS, RULES, Network, refused


def sealed(net, ballot=ACCEPT):
    job = Job(net).train().draw()
    return job.commit_vote(0, ballot).commit_vote(1, ACCEPT).commit_vote(2, ACCEPT)


def test_only_a_seats_holder_commits_and_reveals(net):
    job = Job(net).train().draw()
    for sender, seat in [(job.holders[1], 0), (net.outsider, 0), (job.holders[0], 3)]:
        with refused("not your seat"):
            net.send(sender, net.calls.commit_vote(job.terms, 0, seat, bytes(32)))
    for seat in range(3):
        job.commit_vote(seat, ACCEPT)
    with refused("not your seat"):
        net.send(job.holders[1], net.calls.reveal_vote(job.terms, 0, 0, ACCEPT, SALT))


def test_a_seat_commits_once_even_to_zero(net):
    job = Job(net).train().draw().commit_vote(0, ACCEPT, commitment=bytes(32))
    with refused("already committed"):
        job.commit_vote(0, ACCEPT)


def test_a_seat_reveals_once(net):
    job = sealed(net).reveal(0, ACCEPT)
    with refused("not what you committed"):
        job.reveal(0, ACCEPT)


def test_nothing_is_revealed_while_a_seat_can_still_commit(net):
    job = Job(net).train().draw().commit_vote(0, ACCEPT).commit_vote(1, ACCEPT)
    with refused("not taking reveals"):
        job.reveal(0, ACCEPT)
    job.lapse_check().reveal(0, ACCEPT)
    with refused("not taking commits"):
        job.commit_vote(2, ACCEPT)


def test_a_replaced_seat_cannot_commit(net):
    job = Job(net).train().vote(ACCEPT).draw()
    with refused("too late"):
        job.commit_vote(1, ACCEPT)


def test_a_commit_left_sealed_cannot_be_opened_on_appeal(net):
    job = Job(net).train().draw().commit_vote(1, ACCEPT).commit_vote(2, ACCEPT)
    for_appeal = vote_commitment(job.id, 0, True, job.holders[0], ACCEPT, SALT)
    job.commit_vote(0, ACCEPT, commitment=for_appeal).reveal(1, ACCEPT).reveal(2, ACCEPT)
    job.lapse_check().appeal(job.requester).draw()
    for seat in range(3, 7):
        job.commit_vote(seat, ACCEPT)
    with refused("too late"):
        job.reveal(0, ACCEPT)


@ON_BOTH_EVMS
@pytest.mark.parametrize("phase", ["commit", "reveal"])
def test_votes_are_taken_until_the_deadline_and_the_phase_lapses_after(net, phase):
    if phase == "commit":
        job, move, window_s = Job(net).train().draw(), Job.commit_vote, 1000
    else:
        job, move, window_s = sealed(net), Job.reveal, RULES.reveal_s
    assert job.check.deadline == net.chain.head.time + window_s
    net.skip_to(job.check.deadline)
    assert due_calls(job.task, net.chain.head) == []
    with refused("not yet"):
        job.advance_check()
    with net.rewound():
        move(job, 0, ACCEPT)

    net.chain.mine()
    with refused(f"not taking {phase}s"):
        move(job, 0, ACCEPT)
    with net.rewound():
        job.advance_check()
    net.chain.mine()
    assert due_calls(job.task, net.chain.head) == [(DeadlineCall.ADVANCE_CHECK, 0)]


def test_only_a_check_under_way_can_be_advanced(net):
    job = Job(net).assign().accept()
    with refused("nothing to advance"):
        job.advance_check()
    job.commit().vote(ACCEPT, ACCEPT, ACCEPT)
    with refused("nothing to advance"):
        job.lapse_check()


@pytest.mark.parametrize(
    ("verdict", "distance", "coherent"),
    [
        (Verdict.ACCEPTED, 1000, True),
        (Verdict.ACCEPTED, 1001, False),
        (Verdict.FORGED, 1000, False),
        (Verdict.FORGED, 1001, True),
        (Verdict.FORGED, MAX_DISTANCE, True),
        (Verdict.FORGED, MAX_DISTANCE + 1, False),
        (Verdict.MALFORMED, MAX_DISTANCE - 1, False),
        (Verdict.MALFORMED, MAX_DISTANCE, True),
        (Verdict.WITHHELD, 0, True),
        (Verdict.WITHHELD, 1, False),
        (Verdict.UNDECIDED, 0, True),
        (Verdict.UNDECIDED, 1, False),
        (Verdict.UNDRAWN, 0, False),
        (Verdict.UNHELPFUL, 0, False),
        (0, 0, False),
    ],
)
def test_a_ballots_distance_must_fit_its_verdict(net, verdict, distance, coherent):
    ballot = replace(ACCEPT, verdict=verdict, distance=distance)
    job = sealed(net, ballot)
    if coherent:
        assert job.reveal(0, ballot).check.seats[0].ballot == ballot
    else:
        with refused("incoherent ballot"):
            job.reveal(0, ballot)


@ON_BOTH_EVMS
@pytest.mark.parametrize(
    "other", ["task", "group", "round", "voter", "ballot", "salt", "chain", "market"]
)
def test_a_commitment_made_for_something_else_does_not_open(net, other):
    job = Job(net, groups=2).train().draw()
    honest = {
        "task": job.id,
        "group": 0,
        "on_appeal": False,
        "voter": job.holders[0],
        "ballot": ACCEPT,
        "salt": SALT,
    }
    change = {
        "task": {"task": Job(net).id},
        "group": {"group": 1},
        "round": {"on_appeal": True},
        "voter": {"voter": job.holders[1]},
        "ballot": {"ballot": replace(ACCEPT, appeal_witness=1)},
        "salt": {"salt": bytes(32)},
        "chain": {"task": task_id(net.chain.chain_id + 1, net.market, job.terms)},
        "market": {"task": task_id(net.chain.chain_id, net.court, job.terms)},
    }[other]
    job.commit_vote(0, ACCEPT, commitment=vote_commitment(**honest | change))
    job.commit_vote(1, ACCEPT, commitment=vote_commitment(**honest | {"voter": job.holders[1]}))
    job.commit_vote(2, ACCEPT).reveal(1, ACCEPT)
    with refused("not what you committed"):
        job.reveal(0, ACCEPT)


@ON_BOTH_EVMS
def test_the_same_terms_are_another_task_on_another_network(net):
    job = Job(net)
    elsewhere = Job(Network(net.chain, seats=3))
    assert elsewhere.terms == job.terms
    assert elsewhere.task.id != job.task.id
    net.chain.chain_id += 1
    with refused("not open"):
        job.assign()


def test_a_small_network_can_have_groups_of_one(net):
    small = Network(net.chain, replace(RULES, group_size=1, appeal_size=2), seats=3)
    job = Job(small).train().vote(FORGED)
    assert job.check.verdict == Verdict.FORGED
    job.appeal(job.trainer).vote(ACCEPT, ACCEPT)
    assert (job.check.phase, job.judgements) == (CheckPhase.FINAL, "lied paid paid")
    assert job.finish().payments["trainer compensation"] == 4 * FEE + FEE
    small.assert_solvent()
