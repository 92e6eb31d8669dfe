"""The odds in the docs and in receipts, against every way in which seven seats can fall."""

import itertools
import math

import pytest

from protocol.audit_claims import forgery_chance
from protocol.rules import DEVNET_RULES
from protocol.votes import Ballot, Reason, Verdict, majority
from tests.chains import ROOT

TRUST = (ROOT / "docs/version-1.md").read_text()
SHARES = {"5%": 0.05, "10%": 0.1, "20%": 0.2, "33%": 1 / 3, "50%": 0.5}


def chance(share, is_appealed):
    """That forged work is accepted. `is_appealed` sees which of the first three seats collude."""

    def is_accepted(seats):
        votes = (Verdict.ACCEPTED if colludes else Verdict.WITHHELD for colludes in seats)
        return majority([Ballot(vote, Reason.PASSED) for vote in votes], 3) == Verdict.ACCEPTED

    def passes(seats):
        stands = is_accepted(seats[:3]) and not is_appealed(seats[:3])
        return stands or is_accepted(seats)

    return sum(
        math.prod(share if colludes else 1 - share for colludes in seats)
        for seats in itertools.product([True, False], repeat=7)
        if passes(seats)
    )


def with_recheck(share):
    return chance(share, lambda _: True)


def by_default(share):
    return chance(share, lambda seats: not all(seats))


def with_no_appeal(share):
    return chance(share, lambda _: False)


def cells(chances):
    return " | ".join(f"{each:.2%}" if each < 0.01 else f"{each:.1%}" for each in chances)


@pytest.mark.parametrize("share", SHARES.values())
def test_a_receipt_gives_the_odds_that_follow_from_the_votes(share):
    assert forgery_chance(share, DEVNET_RULES) == pytest.approx(by_default(share))
    unheard = forgery_chance(share, DEVNET_RULES, is_dissent_heard=False)
    assert unheard == pytest.approx(with_no_appeal(share))


@pytest.mark.parametrize(("name", "share"), SHARES.items())
def test_the_docs_give_the_odds_in_one_group(name, share):
    row = cells(odds(share) for odds in (with_recheck, by_default, with_no_appeal))
    assert f"| {name} | {row} |" in TRUST


@pytest.mark.parametrize("groups", [8, 32])
def test_the_docs_give_the_odds_in_a_job(groups):
    each = (odds(share) for odds in (by_default, with_no_appeal) for share in (0.1, 0.2))
    (row,) = [line for line in TRUST.splitlines() if line.startswith(f"| {groups} | ")]
    assert row.endswith(f"| {cells(1 - (1 - one) ** groups for one in each)} |")


def test_the_docs_give_the_odds_of_seats_added_for_an_appeal():
    assert f"all four {math.comb(90, 4) / math.comb(97, 4):.0%} of the time" in TRUST
