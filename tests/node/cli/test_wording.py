"""Every code that a command prints has plain words, and no figure is made to look better."""

import re

import pytest

from node.cli import wording
from node.dashboard.page import ASSETS
from protocol.jsonform import to_json
from protocol.ledger import Purpose
from protocol.money import COIN
from protocol.votes import BOUND, MAX_DISTANCE, Judgement, Verdict


@pytest.mark.parametrize(
    ("distance", "words"),
    [
        (0, "Matches exactly"),
        (1, "Matches, with 1,000 times the room to spare"),
        (66, "Matches, with 15 times the room to spare"),
        (101, "Matches, with 9.9 times the room to spare"),
        (500, "Matches, with 2 times the room to spare"),
        (BOUND, "Matches, with almost no room to spare"),
        (BOUND + 1, "Does not match: off by 1.1 times the tolerance"),
        (2_500_000, "Does not match: off by 2,500 times the tolerance"),
        (MAX_DISTANCE, "Does not match"),
    ],
)
def test_a_ballots_distance_in_words(distance, words):
    assert wording.describe_distance(distance / BOUND) == words


def test_every_purpose_and_judgement_has_words():
    for purpose in map(to_json, Purpose):
        assert wording.describe_payment(purpose) != purpose
    assert len({wording.describe_judgement(to_json(each)) for each in Judgement}) == len(Judgement)


def test_exactly_the_rejections_say_rejected():
    for verdict in Verdict:
        words = wording.describe_outcome(to_json(verdict))
        assert words.startswith("rejected: ") == (verdict.summary == "rejected")


def test_the_dashboard_has_words_for_the_same_codes():
    described = set(re.findall(r'^  \["([^"]+)", ', (ASSETS / "wording.js").read_text(), re.M))
    assert described >= {to_json(each) for kind in (Purpose, Judgement, Verdict) for each in kind}


def test_a_bond_is_described_by_the_way_that_it_moves():
    assert "lost if" in wording.describe_movement("bond", -1)
    assert "returned" in wording.describe_movement("bond", 1)


def test_amounts_name_their_unit():
    assert [wording.coins(each) for each in (COIN, COIN // 4)] == ["1 coin", "0.25 coins"]
