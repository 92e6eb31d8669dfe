# pragma version 0.4.3
"""
@title From a group's votes to its verdict, and to what each seat has earned
@license Apache-2.0
"""

from . import shared

# How far honest votes may differ: each projection in 4096ths, and the gain in ppm.
WITNESS_TOLERANCE: constant(uint256) = 40
HALF_WITNESS_TOLERANCE: constant(uint256) = 1200
GAIN_TOLERANCE: constant(uint256) = 500
HALF_GAIN_TOLERANCE: constant(uint256) = 10_000
# An outvoted distance is a lie, not a borderline result, beyond this factor from the median.
FAR: constant(uint256) = 2


# A verdict of 0 marks a seat that revealed nothing.
struct Vote:
    verdict: uint256
    distance: uint256
    gain_ppm: uint256
    witness: uint256
    appeal_witness: uint256


struct Result:
    verdict: uint256
    gain_ppm: uint256
    judgements: uint256  # Four bits a seat.


@internal
@pure
def count(
    votes: DynArray[Vote, shared.MAX_SEATS],
    appeal_from: uint256,
    appealed: bool,
    quorum: uint256,
    half_precision: bool,
) -> Result:
    """
    @param appeal_from The first seat that was drawn on appeal; the number of seats if none was.
    """
    cast: uint256[shared.FORGED + 1] = empty(uint256[shared.FORGED + 1])
    distances: DynArray[uint256, shared.MAX_SEATS] = []
    gains: DynArray[uint256, shared.MAX_SEATS] = []
    reheard: bool = False
    for seat: uint256 in range(len(votes), bound=shared.MAX_SEATS):
        vote: Vote = votes[seat]
        cast[vote.verdict] += 1
        if vote.verdict == shared.ACCEPTED:
            gains.append(vote.gain_ppm)
        if self._has_distance(vote.verdict):
            distances.append(vote.distance)
            reheard = reheard or seat >= appeal_from

    verdict: uint256 = self._majority(cast, quorum)
    result: Result = Result(verdict=verdict, gain_ppm=self._median(gains), judgements=0)
    median_distance: uint256 = self._median(distances)
    confirmed: uint256 = 0
    fresh: uint256 = 0
    if verdict == shared.ACCEPTED:
        confirmed, fresh = self._compare_witnesses(votes, appeal_from, half_precision)

    for seat: uint256 in range(len(votes), bound=shared.MAX_SEATS):
        vote: Vote = votes[seat]
        accepts: bool = vote.verdict == shared.ACCEPTED
        outvoted: bool = accepts != (verdict == shared.ACCEPTED)
        judgement: uint256 = shared.PAID

        if vote.verdict == 0:
            judgement = shared.ABSENT
        elif verdict == shared.UNDECIDED:
            judgement = shared.UNPAID
        elif vote.verdict == shared.UNDECIDED:
            judgement = shared.ABSENT
        elif outvoted and shared.WITHHELD in [vote.verdict, verdict]:
            # A trainer can open to some seats and not to others, so this proves nothing.
            judgement = shared.UNPAID
        elif outvoted and (
            vote.distance > FAR * median_distance or median_distance > FAR * vote.distance
        ):
            # Nobody is slashed who appealed and could not be heard.
            judgement = shared.LIED if reheard or not appealed else shared.UNPAID
        elif verdict == shared.ACCEPTED:
            # If even an appeal confirms no witness, the steps are too unstable to judge by.
            if shared.bits(confirmed, seat, 1) == 0 and (confirmed != 0 or not reheard):
                judgement = shared.LAZY if reheard else shared.UNPAID
            elif seat >= appeal_from and shared.bits(fresh, seat, 1) == 0 and confirmed != 0:
                judgement = shared.UNPAID
            elif vote.gain_ppm == shared.UNMEASURED_GAIN and vote.gain_ppm != result.gain_ppm:
                judgement = shared.UNPAID
        result.judgements |= judgement << 4 * seat
    return result


@internal
@pure
def _majority(cast: uint256[shared.FORGED + 1], quorum: uint256) -> uint256:
    accepts: uint256 = cast[shared.ACCEPTED]
    proven: uint256 = cast[shared.MALFORMED] + cast[shared.FORGED]
    rejects: uint256 = proven + cast[shared.WITHHELD]
    if accepts == rejects or max(accepts, rejects) < quorum:
        return shared.UNDECIDED
    if accepts > rejects:
        return shared.ACCEPTED
    # A trainer is called a cheat only by a majority that saw the fault.
    if 2 * proven <= accepts + rejects:
        return shared.WITHHELD
    return shared.FORGED if cast[shared.FORGED] > cast[shared.MALFORMED] else shared.MALFORMED


@internal
@pure
def _compare_witnesses(
    votes: DynArray[Vote, shared.MAX_SEATS], appeal_from: uint256, half_precision: bool
) -> (uint256, uint256):
    """
    @return A bit for each seat whose witness and gain most seats share, and a bit for each appeal
            seat whose second witness, which cannot be copied from the first round, half of the
            appeal seats share.
    """
    tolerance: uint256 = HALF_WITNESS_TOLERANCE if half_precision else WITNESS_TOLERANCE
    gain_tolerance: uint256 = HALF_GAIN_TOLERANCE if half_precision else GAIN_TOLERANCE
    confirmed: uint256 = 0
    fresh: uint256 = 0
    for seat: uint256 in range(len(votes), bound=shared.MAX_SEATS):
        mine: Vote = votes[seat]
        if not self._has_distance(mine.verdict):
            continue
        support: int256 = 1
        fresh_support: int256 = 1
        for other: uint256 in range(len(votes), bound=shared.MAX_SEATS):
            theirs: Vote = votes[other]
            if other == seat or not self._has_distance(theirs.verdict):
                continue
            same_gain: bool = (
                shared.UNMEASURED_GAIN in [mine.gain_ppm, theirs.gain_ppm]
                or self._gap(mine.gain_ppm, theirs.gain_ppm) <= gain_tolerance
            )
            support += 1 if same_gain and self._near(mine.witness, theirs.witness, tolerance) else -1
            if min(seat, other) >= appeal_from:
                agrees: bool = self._near(mine.appeal_witness, theirs.appeal_witness, tolerance)
                fresh_support += 1 if agrees else -1
        if support > 0:
            confirmed |= 1 << seat
        if fresh_support >= 0:
            fresh |= 1 << seat
    return confirmed, fresh


@internal
@pure
def _near(witness: uint256, other: uint256, tolerance: uint256) -> bool:
    for offset: uint256 in [0, 16, 32, 48, 64, 80]:
        if self._gap(witness >> offset & 65535, other >> offset & 65535) > tolerance:
            return False
    return True


@internal
@pure
def _gap(first: uint256, second: uint256) -> uint256:
    return unsafe_sub(max(first, second), min(first, second))


@internal
@pure
def _has_distance(verdict: uint256) -> bool:
    return verdict == shared.ACCEPTED or verdict >= shared.MALFORMED


@internal
@pure
def _median(values: DynArray[uint256, shared.MAX_SEATS]) -> uint256:
    """
    @dev The upper median; 0 if there are no values.
    """
    median: uint256 = 0
    for candidate: uint256 in values:
        smaller: uint256 = 0
        for other: uint256 in values:
            if other < candidate:
                smaller += 1
        if smaller <= len(values) // 2:
            median = max(median, candidate)
    return median
