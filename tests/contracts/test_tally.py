"""From ballots to a verdict, and to each seat's judgement."""

import re

import pytest
from msgspec.structs import replace

from contracts.build import SOURCES
from protocol.votes import Verdict
from protocol.witness import PROJECTIONS, witness_gap
from tests.contracts.ballots import (
    ACCEPT,
    FORGED,
    LAZY,
    MALFORMED,
    UNDECIDED,
    UNMEASURED,
    WITHHELD,
    at_distance,
    gaining,
    witness_off_by,
)
from tests.contracts.job import Job
from tests.contracts.network import ON_BOTH_EVMS

BALLOTS = {"A": ACCEPT, "F": FORGED, "M": MALFORMED, "W": WITHHELD, "U": UNDECIDED, "-": None}
BALLOTS |= {"L": LAZY, "N": UNMEASURED}


def tolerance(name, half_precision):
    """These are measured, so the tests follow the source instead of repeating it."""
    pattern = rf"^{'HALF_' * half_precision}{name}_TOLERANCE: constant\(uint256\) = (\w+)"
    return int(re.search(pattern, (SOURCES / "tally.vy").read_text(), re.MULTILINE)[1])


def heard(net, first, on_appeal=(), **terms):
    job = Job(net, **terms).train().vote(*first)
    return job.appeal(job.requester).vote(*on_appeal) if on_appeal else job


@pytest.mark.parametrize(
    ("votes", "verdict", "judgements"),
    [
        ("AAM", "accepted", "paid paid lied"),
        ("AAW", "accepted", "paid paid unpaid"),
        ("AAU", "accepted", "paid paid unpaid"),
        ("AAN", "accepted", "paid paid unpaid"),
        ("NNA", "accepted", "paid paid paid"),
        ("AL-", "accepted", "unpaid unpaid absent"),
        ("FFA", "forged", "paid paid lied"),
        ("FFM", "forged", "paid paid paid"),
        ("FFW", "forged", "paid paid unpaid"),
        ("FMA", "malformed", "paid paid lied"),
        ("FWA", "withheld", "paid paid unpaid"),
        ("WWA", "withheld", "paid paid unpaid"),
        ("WWU", "withheld", "paid paid unpaid"),
        ("AF-", "undecided", "unpaid unpaid absent"),
        ("AUU", "undecided", "unpaid unpaid unpaid"),
        ("AF- AAF-", "accepted", "paid lied absent paid paid lied absent"),
        ("AAF AFF-", "undecided", "unpaid unpaid unpaid unpaid unpaid unpaid absent"),
        ("WWA AAAA", "accepted", "unpaid unpaid paid paid paid paid paid"),
        ("FFA FWWA", "withheld", "paid paid unpaid paid paid paid unpaid"),
        ("AAA AAAL", "accepted", "paid paid paid paid paid paid lazy"),
        # Two seats cannot impose a verdict on five that find the terms unfair.
        ("FFU UUUU", "undecided", "unpaid unpaid unpaid unpaid unpaid unpaid unpaid"),
        # Three seats cannot convict a fourth by having the trainer shut out the rest.
        ("LLA LWWW", "accepted", "paid paid unpaid paid unpaid unpaid unpaid"),
    ],
)
def test_the_verdict_and_judgements(net, votes, verdict, judgements):
    job = heard(net, *([BALLOTS[letter] for letter in letters] for letters in votes.split()))
    assert (job.check.verdict, job.judgements) == (Verdict[verdict.upper()], judgements)


@ON_BOTH_EVMS
@pytest.mark.parametrize(
    ("distances", "judgement"),
    [
        ((990, 1000, 1001), "paid"),
        ((0, 600, 1200), "paid"),
        ((0, 600, 1201), "lied"),
        ((1200, 9000, 600), "paid"),
        ((1201, 9000, 600), "lied"),
    ],
)
def test_an_outvoted_distance_is_slashed_only_beyond_twice_the_median(net, distances, judgement):
    assert heard(net, map(at_distance, distances)).judgements == f"paid paid {judgement}"


def test_shutting_out_seats_cannot_drag_the_median_from_a_borderline_vote(net):
    zero = at_distance(0)
    job = heard(net, (zero, zero, at_distance(1050)), (zero, at_distance(950), WITHHELD, WITHHELD))
    assert job.judgements == "paid paid paid paid paid unpaid unpaid"


def test_a_borderline_rejection_that_stopped_early_is_not_called_lazy(net):
    stopped = replace(at_distance(1050), witness=0)
    near = at_distance(950)
    assert heard(net, (near, near, stopped), [near] * 4).judgements.split()[2] == "unpaid"


@pytest.mark.parametrize("half_precision", [False, True])
@pytest.mark.parametrize(("excess", "judgement"), [(0, "paid"), (1, "unpaid")])
def test_witnesses_and_gains_agree_up_to_the_tolerance(net, half_precision, excess, judgement):
    witness = witness_off_by(tolerance("WITNESS", half_precision) + excess)
    gain = gaining(ACCEPT.gain_ppm + tolerance("GAIN", half_precision) + excess)
    for ballot in (witness, gain):
        job = heard(net, (ACCEPT, ACCEPT, ballot), half_precision=half_precision)
        assert job.judgements == f"paid paid {judgement}"


@ON_BOTH_EVMS
@pytest.mark.parametrize("projection", range(PROJECTIONS))
def test_every_projection_of_a_witness_counts(net, projection):
    gap = tolerance("WITNESS", False) + 1
    ballot = witness_off_by(-gap, projection)
    assert witness_gap(ballot.witness, ACCEPT.witness) == gap
    assert heard(net, (ballot, ACCEPT, ACCEPT)).judgements == "unpaid paid paid"


@pytest.mark.parametrize(("excess", "judgement"), [(0, "unpaid"), (1, "lazy")])
def test_an_appeal_slashes_only_a_witness_or_gain_that_is_far_out(net, excess, judgement):
    witness = witness_off_by(2 * tolerance("WITNESS", True) + excess)
    gain = gaining(ACCEPT.gain_ppm + 2 * tolerance("GAIN", False) + excess)
    job = heard(net, (ACCEPT, witness, gain), [ACCEPT] * 4)
    assert job.judgements.split()[:3] == ["paid", judgement, judgement]


def test_rounding_a_tiny_loss_does_not_part_honest_seats(net):
    ballots = [replace(ACCEPT, loss_before=40, loss_after=after) for after in (20, 20, 21)]
    assert heard(net, ballots).judgements == "paid paid paid"


def test_an_appeal_seat_that_copies_the_first_round_earns_nothing(net):
    copied = replace(ACCEPT, appeal_witness=LAZY.appeal_witness)
    job = heard(net, [ACCEPT] * 3, (ACCEPT, copied, ACCEPT, ACCEPT))
    assert job.judgements.split()[3:] == ["paid", "unpaid", "paid", "paid"]


def test_if_even_an_appeal_confirms_no_witness_every_seat_is_paid(net):
    scattered = [witness_off_by(3000 * seat) for seat in range(7)]
    assert set(heard(net, scattered[:3], scattered[3:]).judgements.split()) == {"paid"}
