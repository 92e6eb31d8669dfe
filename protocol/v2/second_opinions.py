"""Which held-out rows a party has another seat measure again, before it accepts their losses.

Each row has one seat, whose word could decide the bonus. A row is drawn by how much it counts
against the party, so a lie is drawn about as often as it matters. The requester also draws one row
evenly, or a seat could save its work by making up losses that count against nobody.
"""

from collections.abc import Mapping

from protocol.hashing import HashStream
from protocol.money import PPM
from protocol.rows import MAX_HELD_OUT_ROWS
from protocol.v2.ballots import BallotDetails
from protocol.v2.claims import Claim, Subject
from protocol.v2.rules import RulesV2
from protocol.v2.state import TaskV2


def opinions_allowed(task: TaskV2, rules: RulesV2) -> int:
    """Return how many a party may ask for: enough that a lie risks more than it could move."""
    terms = task.terms
    moved_wei = task.price_wei * (terms.bonus_ppm + (0 if terms.audited else PPM)) // PPM
    return min(MAX_HELD_OUT_ROWS, 2 + 8 * moved_wei // rules.stake_wei)


def rows_in_doubt(
    task: TaskV2, details: Mapping[int, BallotDetails], party: str, count: int, secret: bytes
) -> list[Claim]:
    """Draw up to `count` rows for a party to ask about."""
    stream, weights = HashStream("second opinions", secret), _weights(task, details, party)
    rows = [
        Claim(Subject.ROW, share, at) for share, x in details.items() for at in range(len(x.rows))
    ]
    drawn = [rows[stream.below(len(rows))]] if rows and party == task.terms.requester else []
    for claim in drawn:
        weights.pop(claim, None)
    for _ in range(min(count - 1, len(weights))):
        point = stream.below(sum(weights.values()))
        for claim, weight in weights.items():
            point -= weight
            if point < 0:
                drawn.append(claim)
                break
        del weights[drawn[-1]]
    return drawn


def _weights(task: TaskV2, details: Mapping[int, BallotDetails], party: str) -> dict[Claim, int]:
    """Weigh the rows, unless no loss could change the pay in the party's favour."""
    terms, check = task.terms, task.check
    assert check
    is_requester = party == terms.requester
    # The gain that would be best for the party.
    best_ppm = terms.target_gain_ppm if terms.bonus_ppm and not is_requester else terms.min_gain_ppm
    sign = 1 if is_requester else -1
    is_moot = check.were_rows_withheld or (terms.audited and not terms.bonus_ppm)
    if is_moot or sign * (check.gain_ppm - best_ppm) <= 0:
        return {}
    return {
        Claim(Subject.ROW, share, position): max(
            0, sign * ((row.before - row.after) * PPM - best_ppm * row.before)
        )
        # Or a seat could hide its rows by reporting no loss at all.
        + 1
        for share, each in details.items()
        for position, row in enumerate(each.rows)
    }
