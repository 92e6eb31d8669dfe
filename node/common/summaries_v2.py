"""A version 2 task's votes and disputes, as the JSON that commands print."""

from collections.abc import Iterable, Mapping
from typing import Any

from protocol.jsonform import to_json
from protocol.ledger import Purpose
from protocol.receipt import AnyReport
from protocol.v2.ballots import mean_losses, readable_details
from protocol.v2.claims import parse_claim
from protocol.v2.state import Dispute, TaskV2
from protocol.v2.votes import ClaimKind, SeatFault, ShareBallot
from protocol.votes import BOUND, MAX_DISTANCE

Json = dict[str, Any]

# In version 1's words, where it has one.
_VOTES = {
    ClaimKind.NONE: "accepted",
    ClaimKind.FORGERY: "forged",
    ClaimKind.MISSING_EVIDENCE: "withheld",
    ClaimKind.MISSING_ROWS: "undecided",
}
_JUDGEMENTS = {
    None: "unpaid",
    SeatFault.OUTVOTED: "unpaid",
    SeatFault.ABSENT: "absent",
    SeatFault.UNREVEALED: "absent",
    SeatFault.LIED: "lied",
}


def losses(ballots: Iterable[ShareBallot]) -> Json:
    before, after = mean_losses(ballots) or (None, None)
    return {"loss_before": before, "loss_after": after}


def votes(task: TaskV2, reports: Mapping[tuple[int, str], AnyReport]) -> list[Json]:
    """List the seats that gave up or lost a share, and then those that hold one."""
    if task.check is None:
        return []
    paid = {payment.payee for payment in task.payments if payment.purpose == Purpose.FEE}
    found = [
        _vote(seat.share, seat.holder, seat.ballot, _JUDGEMENTS[seat.fault], None)
        for seat in task.check.former_seats
    ]
    for at, share in enumerate(task.check.shares):
        if share.holder is not None:
            judgement = ("paid" if share.holder in paid else "unpaid") if task.outcome else None
            found.append(
                _vote(at, share.holder, share.ballot, judgement, reports.get((at, share.holder)))
            )
    return found


def _vote(
    share: int,
    holder: str,
    ballot: ShareBallot | None,
    judgement: str | None,
    report: AnyReport | None,
) -> Json:
    details, distance = readable_details(ballot), None
    if ballot is not None and not ballot.objection.is_download:
        distance = (details.distance if details and not ballot.objection else MAX_DISTANCE) / BOUND
    stated = ballot and ballot.objection.meaning
    return {
        "verifier": holder,
        "group": 0,
        "share": share,
        "on_appeal": False,
        "vote": ballot and _VOTES.get(ballot.objection),
        "reason": " ".join(report.detail.split()) if report else stated,
        "distance": distance,
        **losses([ballot] if ballot else []),
        "judgement": judgement,
        "signed": report is not None,
    }


def disputes(task: TaskV2) -> list[Json]:
    return list(map(_dispute, task.check.disputes if task.check else ()))


def _dispute(dispute: Dispute) -> Json:
    claim, (votes_for, votes_against) = parse_claim(dispute.claim), dispute.votes
    return {
        "kind": to_json(dispute.kind),
        "claim": dispute.kind.meaning,
        "about": claim and to_json(claim.subject),
        "shares": dispute.shares,
        "claimant": dispute.claimant,
        "outcome": to_json(dispute.outcome),
        "votes_for": votes_for,
        "votes_against": votes_against,
        "jurors": [{"juror": x.holder, "finding": to_json(x.finding)} for x in dispute.jurors],
    }
