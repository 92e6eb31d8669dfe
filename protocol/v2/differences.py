"""How far two seats' results for one share may part before they are worth a closer look."""

from collections.abc import Iterator

from protocol.money import PPM
from protocol.task import Precision, Spec
from protocol.v2.ballots import BallotDetails, RowLosses
from protocol.v2.claims import CLEAR, Claim, Subject
from protocol.v2.pay import witness_tolerance
from protocol.witness import witness_gap

# How far honest machines may part on one row: a share of its loss, or of a tenth of a nat a token.
LOSS_TOLERANCES = {Precision.EXACT: 0.0, Precision.FLOAT32: 0.001, Precision.BFLOAT16: 0.02}
_LEAST_TOKEN_LOSS = PPM // 10


def loss_gap(ours: RowLosses, theirs: RowLosses) -> float:
    pairs = (ours.before, theirs.before), (ours.after, theirs.after)
    return max(abs(x - y) / max(x, _LEAST_TOKEN_LOSS * ours.labels) for x, y in pairs)


def witnesses_differ(spec: Spec, ours: int, theirs: int) -> bool:
    return witness_gap(ours, theirs) > CLEAR * witness_tolerance(spec)


def differing_items(
    ours: BallotDetails, theirs: BallotDetails, share: int, spec: Spec
) -> Iterator[Claim]:
    for at in range(len(ours.tokens)):
        if witnesses_differ(spec, ours.step(at).witness, theirs.step(at).witness):
            yield Claim(Subject.STEP, share, at)
    for at, pair in enumerate(zip(ours.rows, theirs.rows, strict=False)):
        if loss_gap(*pair) > CLEAR * LOSS_TOLERANCES[spec.recipe.precision]:
            yield Claim(Subject.ROW, share, at)
