"""In a pool of three or four, one seat that leaves or abstains changes a whole jury."""

import pytest
from eth_utils import keccak

from protocol.v2.state import CourtPhase
from protocol.v2.votes import ClaimKind
from protocol.votes import Verdict
from tests.contracts.network import STAKE, refused
from tests.contracts.v2.job import (
    ABSTAINS,
    FALSE,
    FORGERY,
    FULL_BONUS,
    NO_EVIDENCE,
    PASS,
    PRICE,
    TRUE,
    Job,
)


@pytest.fixture
def job(net):
    return Job(net, pool=net.small_pool(net.verifiers[:3])).train()


def test_an_accomplice_cannot_hang_a_jury_by_leaving(net, job):
    net.send(job.holders[2], net.calls.leave(job.terms.pool))
    assert job.vote(FORGERY, PASS).judge(TRUE).settle().task.outcome == Verdict.FORGED


def test_a_liar_cannot_escape_its_penalty_by_leaving(net, job):
    liar = job.holders[0]
    net.send(liar, net.calls.leave(job.terms.pool))
    job.vote(FORGERY, PASS).judge(FALSE)
    assert net.burned[liar] == STAKE // 2


def test_a_forger_cannot_use_up_the_seats_objections_and_then_hide_its_forged_share(job):
    job.vote(ABSTAINS, NO_EVIDENCE).judge(FALSE).vote(NO_EVIDENCE, PASS)
    assert job.judge(TRUE).settle().task.outcome == Verdict.WITHHELD


def test_a_claim_that_no_juror_backs_leaves_the_ballot_and_bars_its_claimant(net):
    job, able = Job(net, pool=net.small_pool(net.verifiers[:4])).train(), net.verifiers[:2]
    while job.check.phase == CourtPhase.COMMITTING:
        voters = [share.holder for share in job.check.shares if share.is_voting]
        job.vote(*(PASS if holder in able else ABSTAINS for holder in voters))
    job.dispute(job.requester, ClaimKind.MISREPORT, [0]).judge(ABSTAINS, dict.fromkeys(able, FALSE))
    with refused("no standing"):
        job.dispute(job.requester, ClaimKind.MISREPORT, [1])
    assert job.check.shares[0].ballot == PASS
    assert job.settle().profit(job.trainer) == PRICE + FULL_BONUS


def test_neither_the_parties_nor_new_seats_make_up_the_least_pool(net):
    pool = net.small_pool([net.requester, net.trainer, *net.verifiers[:2]])
    net.join(net.verifiers[2], pool)
    with refused("too few verifiers"):
        Job(net, pool=pool).assign().accept()
    net.wait_for_seats()
    assert len(set(Job(net, pool=pool).train().holders)) == 3


def test_a_lone_juror_cannot_remove_an_accepted_ballot(net, job):
    for holder in job.vote(PASS).holders[:2]:
        net.send(holder, net.calls.leave(job.terms.pool))
    job.dispute(job.requester, ClaimKind.MISREPORT, [0]).judge(TRUE)
    assert job.check.shares[0].ballot == PASS


def test_a_hung_misreport_on_a_rejected_task_leaves_the_objector_its_fee(job):
    objector = job.holders[0]
    job.vote(FORGERY, PASS).judge(TRUE).dispute(job.requester, ClaimKind.MISREPORT, [0])
    assert job.find(TRUE, FALSE, ABSTAINS).keep().holders[0] == objector


@pytest.mark.parametrize("number", range(8))
def test_lying_jurors_pay_however_the_last_draw_finds_the_pool_used_up(net, number):
    pool = net.small_pool(net.verifiers[:6])
    job = Job(net, pool=pool, spec_hash=keccak(b"p%d" % number)).train().vote(FORGERY, PASS)
    job.find(TRUE, TRUE, FALSE).find(TRUE, TRUE, FALSE).keep()
    liars = [juror.holder for juror in job.case.jurors if juror.finding == FALSE]
    assert [net.burned[liar] for liar in liars] == [STAKE // 2] * 2
