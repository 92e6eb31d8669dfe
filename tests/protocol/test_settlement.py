"""Whatever the real contracts settle is accepted, and nothing one wei away from it."""

import random

import pytest
from msgspec.structs import replace

from protocol.ledger import CheckPhase
from protocol.settlement import fault_in_settlement
from tests.contracts.ballots import (
    ACCEPT,
    FORGED,
    LAZY,
    MALFORMED,
    UNDECIDED,
    UNMEASURED,
    WITHHELD,
    gaining,
)
from tests.contracts.job import FEE, Job
from tests.contracts.network import shared_network


@pytest.fixture
def net():
    with shared_network().rewound() as network:
        yield network


def voted(net, *ballots, **terms):
    return Job(net, **terms).train().vote(*ballots)


def appealed(job, by, *ballots):
    return job.appeal(job.holders[by] if isinstance(by, int) else getattr(job, by)).vote(*ballots)


def cancelled(net):
    job = Job(net).assign()
    net.send(job.requester, job.calls.cancel(job.terms))
    return job


def after_failed_trainers(net):
    job = Job(net).assign().lapse().assign().accept().back_out().assign().accept().lapse()
    return job.assign(50).accept().back_out().assign(FEE).accept().back_out()


def in_two_groups(net, *second):
    return voted(net, ACCEPT, ACCEPT, ACCEPT, groups=2).vote(*second, group=1)


STORIES = {
    "accepted": lambda net: voted(net, gaining(33_333), gaining(33_400), gaining(33_500)),
    "diverged": lambda net: Job(net).train(steps_done=37).vote(ACCEPT, ACCEPT, ACCEPT),
    "held-out rows withheld": lambda net: voted(net, UNMEASURED, UNMEASURED, ACCEPT),
    "one seat skips the quality": lambda net: voted(net, UNMEASURED, ACCEPT, ACCEPT),
    "one lazy seat": lambda net: voted(net, LAZY, ACCEPT, ACCEPT),
    "one absent seat": lambda net: voted(net, None, ACCEPT, ACCEPT),
    "replacements": lambda net: voted(net, None, None, ACCEPT).vote(ACCEPT, ACCEPT),
    "unhelpful": lambda net: voted(net, *[gaining(9_999)] * 3, audited=False),
    "forged": lambda net: voted(net, FORGED, ACCEPT, FORGED),
    "malformed": lambda net: voted(net, MALFORMED, MALFORMED, WITHHELD),
    "withheld": lambda net: voted(net, WITHHELD, FORGED, ACCEPT),
    "undecided": lambda net: voted(net, UNDECIDED, None, ACCEPT),
    "undrawn": lambda net: Job(net).train().lapse_check(),
    "expired": lambda net: Job(net),
    "cancelled": cancelled,
    "failed trainers": lambda net: after_failed_trainers(net).train().vote(ACCEPT, ACCEPT, ACCEPT),
    "two groups accept": lambda net: in_two_groups(net, ACCEPT, None, ACCEPT),
    "one group of two rejects": lambda net: in_two_groups(net, FORGED, FORGED, FORGED),
    "rejection overturned": lambda net: appealed(
        voted(net, FORGED, FORGED, ACCEPT), "trainer", *[ACCEPT] * 4
    ),
    "acceptance overturned": lambda net: appealed(
        voted(net, ACCEPT, ACCEPT, FORGED), 2, *[FORGED] * 4
    ),
    "overturned with nobody slashed": lambda net: appealed(
        voted(net, UNDECIDED, UNDECIDED, FORGED), 2, *[FORGED] * 4
    ),
    "lazy seats caught": lambda net: appealed(voted(net, LAZY, LAZY, ACCEPT), 2, *[ACCEPT] * 4),
    "appeal lost": lambda net: appealed(
        voted(net, ACCEPT, ACCEPT, ACCEPT), "requester", *[ACCEPT] * 4
    ),
}


def with_one_wei_moved(task):
    """Between each two neighbouring payments, so that the money still adds up."""
    for at in range(len(task.payments) - 1):
        first, second = task.payments[at : at + 2]
        moved = (
            replace(first, amount_wei=first.amount_wei - 1),
            replace(second, amount_wei=second.amount_wei + 1),
        )
        yield replace(task, payments=task.payments[:at] + moved + task.payments[at + 2 :])


@pytest.mark.parametrize("story", STORIES)
def test_only_the_contracts_own_payments_are_possible(net, story):
    task = STORIES[story](net).finish().task
    assert fault_in_settlement(task, net.rules) is None
    for changed in with_one_wei_moved(task):
        assert fault_in_settlement(changed, net.rules) is not None


@pytest.mark.parametrize("tasks", [6, pytest.param(200, marks=pytest.mark.full)])
def test_random_votes_and_appeals_settle_as_the_rules_expect(tasks):
    choices = [ACCEPT, FORGED, LAZY, MALFORMED, UNDECIDED, UNMEASURED, WITHHELD, gaining(9), None]
    chance = random.Random(1)

    def vote(job):
        while job.check.phase == CheckPhase.DRAWING:
            usual = chance.choice(choices)
            wanted = job.net.read("Court", "check_of", job.id, 0).pending
            job.vote(*(chance.choice([usual, chance.choice(choices)]) for _ in range(wanted)))
        if not job.check.is_decided:  # A seat that committed before its replacements never reveals.
            job.lapse_check()

    for _ in range(tasks):
        with shared_network().rewound() as net:
            job = Job(net, audited=chance.random() < 0.7).train(chance.choice([1, 50 * FEE]))
            vote(job)
            if chance.random() < 0.7:
                vote(job.appeal(chance.choice([job.requester, job.trainer])))
            assert fault_in_settlement(job.finish().task, net.rules) is None
