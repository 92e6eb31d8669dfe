import pytest
from msgspec.structs import replace

from protocol.money import PPM
from protocol.v2.state import CourtPhase
from protocol.v2.votes import ClaimKind, JurorFinding, JuryOutcome, SeatFault
from protocol.votes import Verdict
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

UNSUPPORTED = JurorFinding.UNSUPPORTED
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
    assert net.penalties == [(jurors(job)[5], SeatFault.ABSENT), (jurors(job)[1], SeatFault.LIED)]
    assert job.payments["dispute_fee"] == 6 * JUROR_FEE


def test_a_pool_that_is_used_up_decides_by_majority(net):
    job = objected(net, pool=net.small_pool(net.verifiers[:3])).find(TRUE, TRUE, FALSE)
    assert job.case.outcome == JuryOutcome.UPHELD


def test_abstentions_cannot_leave_a_dispute_to_one_juror(net):
    job = objected(net).find(FALSE, ABSTAINS).judge(ABSTAINS)
    assert (job.case.outcome, job.task.payments, net.penalties) == (JuryOutcome.HUNG, (), [])


def test_a_seat_that_is_alone_in_its_pool_cannot_be_its_own_jury(net):
    pool = net.small_pool(net.verifiers[:3])
    job = Job(net, pool=pool).assign().accept()
    for holder in net.verifiers[1:3]:
        net.send(holder, net.calls.leave(pool))
    job.commit().keep().vote(FORGERY, PASS).judge(TRUE).settle()
    # Two shares passed, but the one that was contested never did.
    assert job.task.outcome == Verdict.UNDECIDED
    assert job.profit(job.requester) == job.profit(job.trainer) == 0


def test_a_hung_jury_on_a_decoy_does_not_silence_an_honest_objection(net):
    job = Job(net, pool=net.small_pool(net.verifiers[:4])).train()
    job.vote(replace(FORGERY, claim=b"d" * 32), FORGERY, PASS)
    job.find(UNSUPPORTED, UNSUPPORTED, TRUE).judge(TRUE)
    assert job.judge(TRUE).settle().profit(job.trainer) == -job.bond_wei


def test_one_seat_of_three_cannot_void_honest_work_while_another_is_away(net):
    job = objected(net, pool=net.small_pool(net.verifiers[:3]))
    liar, away, _ = job.holders
    job.judge(FALSE, {liar: TRUE, away: ABSENT}).vote(PASS)
    assert job.settle().profit(job.trainer) == PRICE + FULL_BONUS


def test_a_disputed_loss_is_measured_again_if_its_jury_is_hung(net):
    job = Job(net, pool=net.small_pool(net.verifiers[:3]), audited=False).train()
    liar, busy, _ = job.vote(NO_GAIN, PASS).holders
    job.dispute(job.trainer, ClaimKind.MISREPORT, [0])
    job.judge(TRUE, {liar: UNSUPPORTED, busy: ABSTAINS}).vote(PASS)
    assert job.settle().profit(job.trainer) == PRICE + FULL_BONUS


def test_a_juror_that_keeps_back_a_losing_finding_loses_a_tenth(net):
    job = objected(net).keep()
    job.commit_finding(0, TRUE).commit_finding(1, TRUE).commit_finding(2, FALSE)
    job.reveal_finding(0, TRUE).reveal_finding(1, TRUE).expire()
    assert net.burned[jurors(job)[2]] == STAKE // 10


def test_a_narrow_finding_burns_no_stake(net):
    job = objected(net, witness_tolerance=50)
    objector = job.holders[0]
    job.find(JurorFinding.NARROWLY_TRUE, JurorFinding.NARROWLY_FALSE)
    job.judge(JurorFinding.NARROWLY_FALSE)
    assert (job.case.outcome, net.penalties) == (
        JuryOutcome.DISMISSED,
        [(objector, SeatFault.OUTVOTED)],
    )
    assert net.burned[objector] == 0


def test_liars_with_no_lead_of_their_own_cannot_burn_a_juror_of_a_split_jury(net):
    job = objected(net, witness_tolerance=50).find(FALSE, FALSE, JurorFinding.NARROWLY_TRUE)
    job.find(FALSE, FALSE, JurorFinding.NARROWLY_FALSE)
    assert job.case.outcome == JuryOutcome.DISMISSED

    honest = jurors(job)[2]
    job.keep()
    assert net.burned[honest] == 0


def test_exact_arithmetic_has_no_narrow_findings(net):
    with refused("incoherent finding"):
        objected(net).find(JurorFinding.NARROWLY_TRUE)


@pytest.mark.parametrize(("tolerance", "gap", "paid"), [(0, 1, 2), (50, 100, 3), (50, 101, 2)])
def test_a_juror_with_the_wrong_witness_is_not_paid(net, tolerance, gap, paid):
    job = objected(net, witness_tolerance=tolerance)
    job.find(TRUE, witnesses=(WITNESS, WITNESS, WITNESS + (gap << 32))).keep()
    assert job.payments["dispute_fee"] == paid * JUROR_FEE


def test_a_claim_with_no_evidence_pays_only_the_jurors_gas(net):
    job = objected(net)
    objector = job.holders[0]
    assert job.judge(UNSUPPORTED).payments["dispute_fee"] == 3 * FLAT_FEE
    assert net.stakes[POOL, objector] == STAKE - 3 * FLAT_FEE


def test_two_seats_cannot_pass_work_that_was_never_shown(net):
    job = objected(net, NO_EVIDENCE).judge(TRUE).settle()
    assert (job.task.outcome, job.profit(job.requester)) == (Verdict.WITHHELD, 0)


def test_evidence_that_turns_up_is_checked_by_the_same_seat(net):
    job = objected(net, NO_EVIDENCE)
    holders = job.holders
    job.judge(FALSE)
    assert (job.holders, job.check.round, net.penalties) == (holders, 2, [])
    with refused("incoherent ballot"):
        job.vote(NO_EVIDENCE)


@pytest.mark.parametrize(("finding", "witness"), [(TRUE, WITNESS), (FALSE, 0)])
def test_only_the_jurors_that_fetched_a_file_are_paid_for_finding_it(net, finding, witness):
    job = objected(net, NO_EVIDENCE)
    with net.base_fee(7):
        job.find(finding, FALSE, witnesses=(witness, WITNESS)).judge(FALSE)
    lazy, *others = map(job.profit, jurors(job))
    assert (lazy, set(others)) == (0, {7 * 85_000})


def test_false_claims_of_missing_files_cost_a_trainer_no_more_than_a_set_sum(net):
    job = Job(net).train().vote(NO_EVIDENCE, PASS)
    while job.check.verdict is None:
        if job.check.phase == CourtPhase.DISPUTED:
            with net.base_fee(FLAT_FEE):
                job.judge(FALSE)
        else:
            voting = [at for at, share in enumerate(job.check.shares) if share.is_voting]
            fresh = [job.check.may_object(x, ClaimKind.MISSING_EVIDENCE) for x in voting]
            job.vote(*(NO_EVIDENCE if each else ABSTAINS for each in fresh))
    assert len(job.check.disputes) > 5
    assert job.settle().payments["trainer bond"] == job.bond_wei - 15 * FLAT_FEE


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


def test_a_liar_cannot_forestall_a_clear_dispute_with_a_narrow_one_of_its_own(net):
    job = Job(net, witness_tolerance=50).train().vote(NO_GAIN, PASS)
    liar = job.holders[0]
    job.dispute(liar, ClaimKind.MISREPORT, [0]).judge(JurorFinding.NARROWLY_TRUE)
    assert net.burned[liar] == STAKE // 2


def test_a_requester_that_finds_a_forgery_is_refunded_and_can_accuse_the_seat(net):
    job = Job(net).train().vote(PASS)
    lazy = job.holders[1]
    job.dispute(job.requester, ClaimKind.FORGERY).judge(TRUE)
    job.dispute(job.requester, ClaimKind.MISREPORT, [1]).judge(TRUE).settle()
    assert (job.task.outcome, job.profit(job.requester)) == (Verdict.FORGED, 2 * JUROR_FEE)
    assert net.penalties == [(lazy, SeatFault.OUTVOTED), (lazy, SeatFault.LIED)]


@pytest.mark.parametrize("finding", [FALSE, ABSTAINS])
def test_only_an_upheld_dispute_undoes_an_acceptance(net, finding):
    job = Job(net).train().vote(PASS)
    job.dispute(job.requester, ClaimKind.FORGERY).judge(finding)
    job.dispute(job.requester, ClaimKind.MISSING_EVIDENCE).judge(finding)
    for kind in (ClaimKind.FORGERY, ClaimKind.MISREPORT, ClaimKind.MISSING_EVIDENCE):
        with refused("no standing"):
            job.dispute(job.requester, kind, [0])
    assert job.settle().profit(job.trainer) >= PRICE + FULL_BONUS - 3 * FLAT_FEE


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


def test_a_seat_that_lost_a_deposit_is_still_barred_when_it_gets_another_share(net):
    job = Job(net, pool=net.small_pool(net.verifiers[:3])).train().vote(PASS)
    loser = job.holders[0]
    job.dispute(loser, ClaimKind.FORGERY).judge(FALSE)
    job.dispute(job.trainer, ClaimKind.MISREPORT, [2]).judge(TRUE)
    if job.holders[2] != loser:
        job.vote(ABSTAINS)
    assert job.vote(PASS).holders[2] == loser
    with refused("no standing"):
        job.dispute(loser, ClaimKind.FORGERY)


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
    real.judge(FALSE)
    assert net.burned[liar] == STAKE // 2
    for job in staged:
        job.judge(UNSUPPORTED)
    assert sum(job.payments.get("dispute_fee", 0) for job in staged) <= STAKE // 2


def test_a_liar_cannot_shelter_its_stake_in_disputes_of_its_own(net):
    pool, liar = net.small_pool(net.verifiers[:3]), net.verifiers[0]
    dear = {"claim_fee_wei": STAKE // 64 - FLAT_FEE}
    staged = [Job(net, pool=pool, **dear).train().vote(PASS) for _ in range(2)]
    for job in staged:
        job.dispute(job.requester, ClaimKind.MISREPORT, [job.holders.index(liar)])
    real = Job(net, pool=pool).train()
    real.vote(*(FORGERY if holder == liar else PASS for holder in real.holders))
    real.judge(FALSE, {liar: TRUE})
    for job in staged:
        job.judge(UNSUPPORTED)
    assert net.stakes[pool, liar] == 0


def test_a_seat_whose_stake_is_tied_up_still_pays_for_a_false_objection(net):
    pool, liar = net.small_pool(net.verifiers[:3]), net.verifiers[0]
    for _ in range(2):
        staged = Job(net, pool=pool, claim_fee_wei=STAKE // 64 - FLAT_FEE).train().vote(PASS)
        staged.dispute(staged.requester, ClaimKind.MISREPORT, [staged.holders.index(liar)])
    real = Job(net, pool=pool).train()
    real.vote(*(FORGERY if holder == liar else PASS for holder in real.holders)).judge(UNSUPPORTED)
    assert (net.burned[liar], net.is_seated(liar, pool)) == (3 * FLAT_FEE, False)
