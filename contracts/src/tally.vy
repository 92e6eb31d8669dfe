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
# A result is borderline, and never slashed, unless it is out by more than this factor.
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
    can_appeal: bool,
    quorum: uint256,
    half_precision: bool,
) -> Result:
    """
    @dev A trainer picks who gets to measure, by opening to them. So a vote is slashed only on the
         word of a majority of all the ballots, not just of those that carry a measurement.
    @param appeal_from The first seat that was drawn on appeal; the number of seats if none was.
    @param can_appeal Whether a seat that is wronged by this count still has an appeal in reach.
    """
    cast: uint256[shared.FORGED + 1] = empty(uint256[shared.FORGED + 1])
    gains: DynArray[uint256, shared.MAX_SEATS] = []
    reheard: bool = False
    for seat: uint256 in range(len(votes), bound=shared.MAX_SEATS):
        vote: Vote = votes[seat]
        cast[vote.verdict] += 1
        if vote.verdict == shared.ACCEPTED:
            gains.append(vote.gain_ppm)
        reheard = reheard or (seat >= appeal_from and self._is_measured(vote.verdict))

    half: uint256 = (len(votes) - cast[0]) // 2
    verdict: uint256 = self._majority(cast, max(quorum, half + 1))
    result: Result = Result(verdict=verdict, gain_ppm=self._median(gains), judgements=0)
    confirmed: uint256 = 0
    fresh: uint256 = 0
    if verdict == shared.ACCEPTED:
        confirmed, fresh = self._compare_witnesses(votes, appeal_from, half_precision)

    for seat: uint256 in range(len(votes), bound=shared.MAX_SEATS):
        vote: Vote = votes[seat]
        outvoted: bool = (vote.verdict == shared.ACCEPTED) != (verdict == shared.ACCEPTED)
        judgement: uint256 = shared.PAID

        if vote.verdict == 0:
            judgement = shared.ABSENT
        elif shared.UNDECIDED in [vote.verdict, verdict]:
            judgement = shared.UNPAID
        elif shared.WITHHELD in [vote.verdict, verdict]:
            # A trainer can open to some seats and not to others, so this proves nothing.
            if outvoted or verdict != shared.WITHHELD:
                judgement = shared.UNPAID
        elif outvoted and self._far_distances(votes, vote) > half:
            judgement = shared.LIED if reheard or can_appeal else shared.UNPAID
        elif verdict == shared.ACCEPTED:
            # If even an appeal confirms no witness, the steps are too unstable to judge by.
            if shared.bits(confirmed, seat, 1) == 0 and (confirmed != 0 or not reheard):
                judgement = shared.UNPAID
                # A seat that rejects may have stopped early, with half a witness.
                if reheard and not outvoted:
                    if self._far_witnesses(votes, vote, confirmed, half_precision) > half:
                        judgement = shared.LAZY
            elif seat >= appeal_from and shared.bits(fresh, seat, 1) == 0 and confirmed != 0:
                judgement = shared.UNPAID
            elif vote.gain_ppm == shared.UNMEASURED_GAIN and vote.gain_ppm != result.gain_ppm:
                judgement = shared.UNPAID
        result.judgements |= judgement << 4 * seat
    return result


@internal
@pure
def _majority(cast: uint256[shared.FORGED + 1], needed: uint256) -> uint256:
    proven: uint256 = cast[shared.MALFORMED] + cast[shared.FORGED]
    if cast[shared.ACCEPTED] >= needed:
        return shared.ACCEPTED
    # A trainer is called a cheat only by a majority that saw the fault.
    if proven >= needed:
        return shared.FORGED if cast[shared.FORGED] > cast[shared.MALFORMED] else shared.MALFORMED
    return shared.WITHHELD if proven + cast[shared.WITHHELD] >= needed else shared.UNDECIDED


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
    # Each seat's agreements, with itself too, less its disagreements.
    support: int256[shared.MAX_SEATS] = empty(int256[shared.MAX_SEATS])
    fresh_support: int256[shared.MAX_SEATS] = empty(int256[shared.MAX_SEATS])
    for seat: uint256 in range(len(votes), bound=shared.MAX_SEATS):
        mine: Vote = votes[seat]
        if not self._is_measured(mine.verdict):
            continue
        support[seat] += 1
        fresh_support[seat] += 1
        for earlier: uint256 in range(seat, bound=shared.MAX_SEATS):
            theirs: Vote = votes[earlier]
            if not self._is_measured(theirs.verdict):
                continue
            score: int256 = 1 if self._agree(mine, theirs, tolerance, gain_tolerance) else -1
            support[seat] += score
            support[earlier] += score
            if earlier >= appeal_from:
                agrees: bool = self._near(mine.appeal_witness, theirs.appeal_witness, tolerance)
                fresh_support[seat] += 1 if agrees else -1
                fresh_support[earlier] += 1 if agrees else -1

    confirmed: uint256 = 0
    fresh: uint256 = 0
    for seat: uint256 in range(len(votes), bound=shared.MAX_SEATS):
        confirmed |= convert(support[seat] > 0, uint256) << seat
        fresh |= convert(fresh_support[seat] >= 0, uint256) << seat
    return confirmed, fresh


@internal
@pure
def _far_distances(votes: DynArray[Vote, shared.MAX_SEATS], mine: Vote) -> uint256:
    """
    @return How many seats measured a distance far from this one, on the other side of the bound.
    """
    found: uint256 = 0
    for theirs: Vote in votes:
        low: uint256 = min(mine.distance, theirs.distance)
        high: uint256 = max(mine.distance, theirs.distance)
        opposed: bool = low <= shared.BOUND and high > shared.BOUND
        if self._is_measured(theirs.verdict) and opposed and high > FAR * low:
            found += 1
    return found


@internal
@pure
def _far_witnesses(
    votes: DynArray[Vote, shared.MAX_SEATS], mine: Vote, confirmed: uint256, half_precision: bool
) -> uint256:
    """
    @dev A made-up witness is far even by the looser precision's measure, so that one is used
         throughout: it keeps an unstable step from convicting a seat with unusual hardware.
    @return How many confirmed seats have a witness or a gain far from this one.
    """
    tolerance: uint256 = FAR * HALF_WITNESS_TOLERANCE
    gain_tolerance: uint256 = FAR * (HALF_GAIN_TOLERANCE if half_precision else GAIN_TOLERANCE)
    found: uint256 = 0
    for seat: uint256 in range(len(votes), bound=shared.MAX_SEATS):
        if not self._agree(mine, votes[seat], tolerance, gain_tolerance):
            found += shared.bits(confirmed, seat, 1)
    return found


@internal
@pure
def _agree(mine: Vote, theirs: Vote, tolerance: uint256, gain_tolerance: uint256) -> bool:
    same_gain: bool = (
        shared.UNMEASURED_GAIN in [mine.gain_ppm, theirs.gain_ppm]
        or self._gap(mine.gain_ppm, theirs.gain_ppm) <= gain_tolerance
    )
    return same_gain and self._near(mine.witness, theirs.witness, tolerance)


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
def _is_measured(verdict: uint256) -> bool:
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
