"""What a passing ballot states of each step and row, so that a dispute can name a single one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from protocol.codec import Record, decode, encode
from protocol.errors import PeerError
from protocol.money import PPM
from protocol.rows import MAX_HELD_OUT_ROWS
from protocol.task import MAX_ROW_TOKENS
from protocol.v2.log import WITNESS_BYTES
from protocol.v2.sample import ShareWork
from protocol.v2.votes import ShareBallot

MAX_SHARE_STEPS = 360  # So that the details fit in a ballot.
MAX_ROW_LOSS = 1024 * PPM * MAX_ROW_TOKENS

_Tokens = Annotated[int, Meta(ge=0, lt=2**32)]
_Loss = Annotated[int, Meta(ge=0, le=MAX_ROW_LOSS)]
_Length = Annotated[int, Meta(ge=1, le=MAX_ROW_TOKENS)]


@dataclass(frozen=True)
class StatedStep:
    """What a seat found by recomputing one step."""

    witness: int
    tokens: int


class RowLosses(Record, frozen=True, array_like=True):
    """One held-out row's loss before and after training, summed, in millionths of a nat."""

    before: _Loss
    after: _Loss
    tokens: _Length
    labels: _Length


class BallotDetails(Record, frozen=True):
    """The `details` of a ballot that passes its share, in the order of the share's items."""

    witnesses: bytes
    tokens: tuple[_Tokens, ...]
    rows: Annotated[tuple[RowLosses, ...], Meta(max_length=MAX_HELD_OUT_ROWS)]
    distance: Annotated[int, Meta(ge=0, lt=2**16)] = 0  # The worst step's, in 1000ths of its bound.

    def step(self, position: int) -> StatedStep:
        witness = self.witnesses[WITNESS_BYTES * position :][:WITNESS_BYTES]
        return StatedStep(int.from_bytes(witness), self.tokens[position])


def details_of(
    steps: Sequence[StatedStep], rows: Sequence[RowLosses], distance: int = 0
) -> BallotDetails:
    witnesses = b"".join(step.witness.to_bytes(WITNESS_BYTES) for step in steps)
    return BallotDetails(witnesses, tuple(step.tokens for step in steps), tuple(rows), distance)


def passing_ballot(details: BallotDetails, paid_tokens: int) -> ShareBallot:
    """Build the ballot. `paid_tokens` is the work that earns the whole of a share's fee."""
    tokens = sum(details.tokens) + sum(row.tokens for row in details.rows)
    return ShareBallot(
        loss_before=sum(row.before for row in details.rows),
        loss_after=sum(row.after for row in details.rows),
        work_ppm=min(PPM, tokens * PPM // paid_tokens),
        details=encode(details),
    )


def checked_details(
    ballot: ShareBallot, work: ShareWork, paid_tokens: int, *, were_rows_withheld: bool
) -> BallotDetails:
    """Return a passing ballot's details. Raises `PeerError` unless they fit it and its share."""
    details = decode(ballot.details, BallotDetails)
    steps = len(work.steps)
    if (len(details.witnesses), len(details.tokens)) != (WITNESS_BYTES * steps, steps):
        raise PeerError("the ballot does not give a witness for each of its steps")
    if len(details.rows) != len(work.rows) and (details.rows or not were_rows_withheld):
        raise PeerError("the ballot does not give the losses of each of its held-out rows")
    if passing_ballot(details, paid_tokens) != ballot:
        raise PeerError("the ballot's losses or its work do not follow from its details")
    return details


def readable_details(ballot: ShareBallot | None) -> BallotDetails | None:
    try:
        return decode(ballot.details, BallotDetails) if ballot else None
    except PeerError:
        return None


def mean_losses(ballots: Iterable[ShareBallot]) -> tuple[float, float] | None:
    """Return the loss of a labelled token before and after, over the rows of these ballots."""
    rows = [row for x in map(readable_details, ballots) if x is not None for row in x.rows]
    before, after = sum(row.before for row in rows), sum(row.after for row in rows)
    labels = sum(row.labels for row in rows)
    return (before / labels / PPM, after / labels / PPM) if before else None
