"""The ballots that honest, lazy and lying verifiers cast."""

from msgspec.structs import replace

from protocol.votes import MAX_DISTANCE, Ballot, Reason, Verdict

LOSS = 2_000_000


def witness(*projections):
    return sum((2**15 + value) << 16 * at for at, value in enumerate(projections))


ACCEPT = Ballot(
    Verdict.ACCEPTED,
    Reason.PASSED,
    distance=20,
    loss_before=LOSS,
    loss_after=LOSS * 8 // 10,
    witness=witness(5000, -3000, 800, -6100, 2700, 4100),
    appeal_witness=witness(-900, 4400, -5200, 1300, 3600, -2500),
)
FORGED = replace(ACCEPT, verdict=Verdict.FORGED, reason=Reason.STEP, distance=200_000)
MALFORMED = Ballot(Verdict.MALFORMED, Reason.FORM, MAX_DISTANCE)
WITHHELD = Ballot(Verdict.WITHHELD, Reason.NOT_OPENED)
UNDECIDED = Ballot(Verdict.UNDECIDED, Reason.OWN_FAILURE)
UNMEASURED = replace(ACCEPT, loss_before=0, loss_after=0)
# The best guess at a witness, and the one that lazy seats agree on without talking.
GUESS = witness(0, 0, 0, 0, 0, 0)
LAZY = replace(ACCEPT, witness=GUESS, appeal_witness=GUESS)


def gaining(gain_ppm):
    return replace(ACCEPT, loss_after=LOSS - 2 * gain_ppm)


def at_distance(distance):
    return replace(ACCEPT if distance <= 1000 else FORGED, distance=distance)


def witness_off_by(gap, projection=0):
    return replace(ACCEPT, witness=ACCEPT.witness + (gap << 16 * projection))
