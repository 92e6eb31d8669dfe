import pytest
from msgspec.structs import replace

from protocol.money import PPM
from protocol.v2.state import CourtPhase, JuryPhase
from protocol.v2.votes import ClaimKind, JurorFinding, JuryOutcome
from protocol.votes import Judgement, Verdict
from tests.contracts.network import ON_BOTH_EVMS, POOL, STAKE, refused
from tests.contracts.v2.job import (
    ABSENT,
    ABSTAINS,
    FALSE,
    FLAT_FEE,
    FORGERY,
    FULL_BONUS,
    JUROR_FEE,
    NO_EVIDENCE,
    NO_ROWS,
    PASS,
    PRICE,
    SEAT_FEE,
    TRUE,
    WITNESS,
    Job,
)

NO_GAIN = replace(PASS, loss_after=9 * PASS.loss_before)


def objected(net, ballot=FORGERY, **changes):
    """A task whose first seat objects, while the others pass it."""
    return Job(net, **changes).train().vote(ballot, PASS)


def jurors(job):
    return [juror.holder for juror in job.case.jurors]


@ON_BOTH_EVMS
def test_one_objection_convicts_a_forger_and_its_bond_pays_for_everything(net):
    job = objected(net).judge(TRUE).settle()
    assert job.task.outcome == Verdict.FORGED
    assert (job.profit(job.requester), job.profit(job.trainer)) == (0, -job.bond_wei)
    assert (job.payments["dispute_fee"], job.payments["fee"]) == (3 * JUROR_FEE, 3 * SEAT_FEE)


def test_a_false_objection_pays_the_jurors_and_burns_half_a_stake(net):
    job = objected(net)
    liar = job.holders[0]
    job.judge(FALSE).vote(PASS).settle()
    assert job.profit(job.trainer) == PRICE + FULL_BONUS
    assert job.profit(job.requester) == -PRICE - FULL_BONUS - 3 * SEAT_FEE
    assert net.stakes[POOL, liar] == STAKE // 2 - 3 * JUROR_FEE


@ON_BOTH_EVMS
def test_the_jury_grows_until_one_side_leads_by_the_margin(net):
    job = objected(net).find(TRUE, FALSE, TRUE)
    assert len(job.batch()) == 3
    job.find(ABSTAINS, TRUE, ABSENT)
    assert job.case.outcome is None
    job.find(TRUE)
    assert job.case.outcome == JuryOutcome.UPHELD
    assert len(set(jurors(job))) == 9
    assert len({juror.seed for juror in job.case.jurors}) == 3

    job.keep()
    assert net.penalties == [(jurors(job)[5], Judgement.ABSENT), (jurors(job)[1], Judgement.LIED)]
    assert job.payments["dispute_fee"] == 6 * JUROR_FEE


def test_a_pool_that_is_used_up_decides_by_majority(net):
    job = objected(net, pool=net.small_pool(net.verifiers[:3])).find(TRUE, TRUE, FALSE)
    assert job.case.outcome == JuryOutcome.UPHELD


def test_abstentions_cannot_leave_a_dispute_to_one_juror(net):
    job = objected(net).find(FALSE, ABSTAINS).judge(ABSTAINS).settle()
    assert (job.case.outcome, job.task.outcome) == (JuryOutcome.HUNG, Verdict.UNDECIDED)
    assert job.profit(job.requester) == job.profit(job.trainer) == 0
    assert not net.penalties


def test_a_narrow_finding_burns_no_stake(net):
    job = objected(net, witness_tolerance=50)
    job.find(JurorFinding.NARROWLY_TRUE, JurorFinding.NARROWLY_FALSE)
    job.judge(JurorFinding.NARROWLY_FALSE)
    assert (job.case.outcome, net.penalties) == (JuryOutcome.DISMISSED, [])


def test_exact_arithmetic_has_no_narrow_findings(net):
    with refused("incoherent finding"):
        objected(net).find(JurorFinding.NARROWLY_TRUE)


@pytest.mark.parametrize(("tolerance", "gap", "paid"), [(0, 1, 2), (50, 100, 3), (50, 101, 2)])
def test_a_juror_with_the_wrong_witness_is_not_paid(net, tolerance, gap, paid):
    job = objected(net, witness_tolerance=tolerance)
    job.find(TRUE, witnesses=(WITNESS, WITNESS, WITNESS + (gap << 32))).keep()
    assert job.payments["dispute_fee"] == paid * JUROR_FEE


def test_a_claim_with_no_evidence_pays_only_the_jurors_gas(net):
    job = objected(net).judge(JurorFinding.UNSUPPORTED)
    assert (job.payments["dispute_fee"], net.penalties) == (3 * FLAT_FEE, [])


def test_two_seats_cannot_pass_work_that_was_never_shown(net):
    job = objected(net, NO_EVIDENCE).judge(TRUE).settle()
    assert (job.task.outcome, job.profit(job.requester)) == (Verdict.WITHHELD, 0)


def test_evidence_that_turns_up_is_checked_by_the_same_seat_and_nobody_pays(net):
    job = objected(net, NO_EVIDENCE)
    holders = job.holders
    job.judge(FALSE)
    assert (job.holders, job.check.round, job.task.payments) == (holders, 2, ())
    with refused("incoherent ballot"):
        job.vote(NO_EVIDENCE)


def test_a_forger_gains_nothing_by_showing_its_log_to_half_a_jury(net):
    job = objected(net, NO_EVIDENCE, pool=net.small_pool(net.verifiers[:4]))
    job.find(TRUE, TRUE, FALSE).judge(FALSE)
    assert job.case.outcome == JuryOutcome.HUNG
    assert job.vote(FORGERY).judge(TRUE).settle().profit(job.trainer) == -job.bond_wei


@pytest.mark.parametrize("audited", [True, False])
def test_withheld_rows_earn_the_whole_bonus_even_if_they_turn_up_later(net, audited):
    job = Job(net, audited=audited).train().vote(NO_ROWS).judge(TRUE).vote(NO_GAIN)
    assert job.check.gain_ppm == PPM
    assert job.settle().profit(job.trainer) == PRICE + FULL_BONUS
    assert job.payments["dispute_fee"] == 3 * FLAT_FEE


def test_seats_that_measure_nothing_award_no_bonus(net):
    job = Job(net).train().vote(replace(PASS, loss_before=0, loss_after=0)).settle()
    assert job.profit(job.trainer) == PRICE


@ON_BOTH_EVMS
def test_a_trainer_has_a_false_loss_measured_again_at_the_liars_cost(net):
    job = Job(net).train().vote(NO_GAIN, PASS)
    liar = job.holders[0]
    assert job.check.gain_ppm == 0
    job.dispute(job.trainer, ClaimKind.MISREPORT, [0]).judge(TRUE).vote(PASS).settle()
    assert job.profit(job.trainer) == PRICE + FULL_BONUS + JUROR_FEE
    assert net.stakes[POOL, liar] == STAKE // 2 - 4 * JUROR_FEE


def test_a_requester_that_finds_a_forgery_is_refunded_and_can_accuse_the_seat(net):
    job = Job(net).train().vote(PASS)
    lazy = job.holders[1]
    job.dispute(job.requester, ClaimKind.FORGERY).judge(TRUE)
    job.dispute(job.requester, ClaimKind.MISREPORT, [1]).judge(TRUE).settle()
    assert (job.task.outcome, job.profit(job.requester)) == (Verdict.FORGED, 2 * JUROR_FEE)
    assert net.penalties == [(lazy, Judgement.LIED)]


@pytest.mark.parametrize("finding", [FALSE, ABSTAINS])
def test_only_an_upheld_dispute_undoes_an_acceptance(net, finding):
    job = Job(net).train().vote(PASS)
    job.dispute(job.requester, ClaimKind.FORGERY).judge(finding)
    job.dispute(job.requester, ClaimKind.MISSING_EVIDENCE).judge(finding)
    for kind in (ClaimKind.FORGERY, ClaimKind.MISREPORT, ClaimKind.MISSING_EVIDENCE):
        with refused("no standing"):
            job.dispute(job.requester, kind, [0])
    assert job.settle().profit(job.trainer) == PRICE + FULL_BONUS


def test_seats_added_for_a_dispute_are_not_drawn(net):
    job = Job(net, pool=net.small_pool(net.verifiers[:3])).train().vote(PASS)
    for added in net.verifiers[3:]:
        net.join(added, job.terms.pool)
    net.wait_for_seats()
    job.dispute(job.requester, ClaimKind.FORGERY).judge(ABSTAINS)
    assert sorted(jurors(job)) == sorted(net.verifiers[:3])


def test_only_the_parties_and_the_seats_can_dispute(net):
    job = Job(net).train().vote(PASS)
    for claimant, kind in [
        (net.outsider, ClaimKind.FORGERY),
        (job.holders[0], ClaimKind.MISSING_EVIDENCE),
        (job.trainer, ClaimKind.MISSING_EVIDENCE),
        (job.requester, ClaimKind.MISSING_ROWS),
    ]:
        with refused("no standing"):
            job.dispute(claimant, kind)
    job.dispute(job.holders[0], ClaimKind.FORGERY).judge(FALSE)
    with refused("no standing"):
        job.dispute(job.holders[0], ClaimKind.FORGERY)


def test_a_waiver_holds_only_for_the_verdict_that_it_answered(net):
    job = Job(net).train().vote(PASS).waive(net.trainer)
    job.dispute(job.requester, ClaimKind.MISREPORT, [0]).judge(TRUE).vote(NO_GAIN)
    with refused("stale verdict"):
        job.send(job.trainer, "waive", 0)
    assert job.waive(job.requester).check.phase == CourtPhase.DECIDED
    assert job.task.outcome is None


def test_several_objections_are_heard_in_turn(net):
    job = Job(net).train().vote(NO_ROWS, FORGERY, NO_EVIDENCE)
    job.judge(FALSE).judge(FALSE).judge(FALSE)
    assert [(each.kind, each.shares) for each in job.check.disputes] == [
        (ClaimKind.FORGERY, (1,)),
        (ClaimKind.MISSING_EVIDENCE, (2,)),
        (ClaimKind.MISSING_ROWS, (0,)),
    ]
    assert job.vote(PASS).settle().task.outcome == Verdict.ACCEPTED


def test_a_liar_cannot_first_pay_its_stake_to_jurors_of_its_own(net):
    pool, liar = net.small_pool(net.verifiers[:3]), net.verifiers[0]
    dear = {"claim_fee_wei": STAKE // 64 - FLAT_FEE}
    real, *staged = [Job(net, pool=pool, **dear).train() for _ in range(4)]
    for job in (*staged, real):
        job.vote(*(FORGERY if holder == liar else PASS for holder in job.holders))
    for job in staged:
        job.judge(JurorFinding.UNSUPPORTED)
    assert real.case.phase == JuryPhase.DRAWING
    real.judge(FALSE)
    assert net.burned[liar] == STAKE // 2
