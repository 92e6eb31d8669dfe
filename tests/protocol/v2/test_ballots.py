import pytest
from msgspec.structs import replace

from protocol.errors import PeerError
from protocol.money import PPM
from protocol.rows import MAX_HELD_OUT_ROWS
from protocol.task import MAX_ROW_TOKENS
from protocol.v2.ballots import (
    MAX_ROW_LOSS,
    MAX_SHARE_STEPS,
    RowLosses,
    StatedStep,
    checked_details,
    details_of,
    passing_ballot,
)
from protocol.v2.claims import Claim, Subject, finding_for, parse_claim
from protocol.v2.sample import ShareWork
from protocol.v2.votes import MAX_DETAILS_BYTES, JurorFinding

WORK = ShareWork(range(2), [0, 7])
STEPS = [StatedStep(2**95, 30), StatedStep(5, 40)]
ROWS = [RowLosses(9 * PPM, 4 * PPM, 10, 3), RowLosses(PPM, 2 * PPM, 20, 3)]
BALLOT = passing_ballot(details_of(STEPS, ROWS), 400)


def checked(ballot, were_rows_withheld=False):
    return checked_details(ballot, WORK, 400, were_rows_withheld=were_rows_withheld)


def test_a_ballot_sums_its_details_and_is_paid_by_its_tokens():
    assert (BALLOT.loss_before, BALLOT.loss_after, BALLOT.work_ppm) == (10 * PPM, 6 * PPM, PPM // 4)
    assert [checked(BALLOT).step(at) for at in range(2)] == STEPS
    assert passing_ballot(details_of(STEPS, ROWS), 50).work_ppm == PPM


@pytest.mark.parametrize(
    ("ballot", "fault"),
    [
        (replace(BALLOT, loss_after=1), "do not follow"),
        (replace(BALLOT, work_ppm=PPM), "do not follow"),
        (passing_ballot(details_of(STEPS[:1], ROWS), 400), "a witness for each"),
        (passing_ballot(details_of(STEPS, ROWS[:1]), 400), "each of its held-out rows"),
        (passing_ballot(details_of(STEPS, []), 400), "each of its held-out rows"),
        (replace(BALLOT, details=b"\xc1"), "BallotDetails"),
    ],
)
def test_a_ballot_that_does_not_fit_its_share_is_refused(ballot, fault):
    with pytest.raises(PeerError, match=fault):
        checked(ballot)


def test_rows_may_be_left_out_once_a_jury_has_missed_them():
    assert checked(passing_ballot(details_of(STEPS, []), 400), were_rows_withheld=True).rows == ()


def test_the_largest_details_fit_in_the_courts_ballot():
    steps = [StatedStep(2**96 - 1, 2**32 - 1)] * MAX_SHARE_STEPS
    rows = [RowLosses(MAX_ROW_LOSS, MAX_ROW_LOSS, MAX_ROW_TOKENS, MAX_ROW_TOKENS)]
    ballot = passing_ballot(details_of(steps, rows * MAX_HELD_OUT_ROWS, 2**16 - 1), 1)
    assert len(ballot.details) <= MAX_DETAILS_BYTES


def test_a_claim_has_one_encoding():
    claim = Claim(Subject.STEP, 3, 258)
    assert claim.to_bytes() == bytes.fromhex("020300000102") + bytes(26)
    assert parse_claim(claim.to_bytes()) == claim
    assert parse_claim(claim.to_bytes()[:-1] + b"\1") is parse_claim(bytes(32)) is None


def test_a_finding_is_clear_only_well_away_from_the_bound():
    assert [finding_for(x) for x in (0.5, 0.51, 1, 1.01, 2, 2.01)] == [
        JurorFinding.CLEARLY_FALSE,
        *[JurorFinding.NARROWLY_FALSE] * 2,
        *[JurorFinding.NARROWLY_TRUE] * 2,
        JurorFinding.CLEARLY_TRUE,
    ]
