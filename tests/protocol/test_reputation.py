import itertools
import random
from dataclasses import replace

import pytest

from protocol.attestations import Conduct, Evidence
from protocol.reputation import HALF_LIFE_S, HEARSAY_TASKS, KEPT_OF_A_PAIR, Reputation, Score

_numbers = itertools.count()


def make_evidence(author, subject, conduct=Conduct.DELIVERED, **changes):
    """Of two with one time, the one made later counts as later."""
    price_wei = 100 if conduct == Conduct.DELIVERED else 0
    evidence = Evidence(
        author, subject, next(_numbers).to_bytes(32), 0, conduct, 0, True, price_wei
    )
    return replace(evidence, **changes)


def attest(view, count, *statement, **changes):
    for _ in range(count):
        view.add(make_evidence(*statement, **changes))
    return view


def test_a_stranger_has_the_uniform_prior():
    score = Reputation("me").score("stranger")
    assert (score.mean, score.is_untried, score.is_proven) == (0.5, True, False)
    assert score.deviation == pytest.approx(12**-0.5)


def test_three_deliveries_prove_a_trainer():
    view = attest(Reputation("me"), 2, "me", "t")
    assert not view.score("t").is_proven
    assert attest(view, 1, "me", "t").score("t") == Score(3, 0)
    assert view.score("t").is_proven


def test_a_long_record_survives_one_failure_and_not_three():
    view = attest(Reputation("me"), 500, "me", "t")
    assert attest(view, 1, "me", "t", Conduct.REJECTED).score("t") == Score(15.5, 1)
    assert view.score("t").is_proven
    assert not attest(view, 2, "me", "t", Conduct.VANISHED).score("t").is_proven


def test_evidence_fades_by_chain_time():
    view = attest(Reputation("me"), 4, "me", "t")
    assert view.score("t").successes == 4
    view.advance_to(HALF_LIFE_S)
    assert view.score("t").successes == 2


def test_one_ignored_assignment_is_remembered_the_next_day():
    view = attest(Reputation("me"), 1, "me", "t", Conduct.IGNORED)
    view.advance_to(86400)
    assert not view.score("t").is_untried


def test_a_duplicate_counts_once():
    view, evidence = Reputation("me"), make_evidence("me", "t")
    assert view.add(evidence) == view.add(evidence) == []
    assert (len(view), view.score("t")) == (1, Score(1, 0))


def test_removing_evidence_undoes_it_and_removing_it_again_does_nothing():
    view, evidence = Reputation("me"), make_evidence("me", "t")
    view.add(evidence)
    assert view.trust("t") == view.score("t").successes == 1
    view.remove(evidence)
    view.remove(evidence)
    assert (len(view), view.subjects(), view.trust("t"), view.score("t")) == (0, [], 0, Score())


def test_a_peer_that_no_trust_reaches_has_no_say():
    view = attest(Reputation("me"), 3, "me", "t")
    attest(view, 9, "stranger", "t", Conduct.REJECTED)
    attest(view, 9, "stranger", "friend", work_per_s=1e9)
    attest(view, 9, "friend", "stranger")
    assert (view.score("t"), view.score("friend")) == (Score(3, 0), Score())


def test_an_anchor_is_believed_until_it_is_no_longer_named():
    view = attest(Reputation("me", ["anchor"]), 2, "anchor", "t", Conduct.REJECTED)
    assert view.score("t").failures == 2
    view.advance_to(0, anchors=[])
    assert view.score("t") == Score()


def test_trust_reaches_another_requester_through_a_shared_trainer():
    view = attest(Reputation("me"), 1, "other", "bad", Conduct.VANISHED)
    attest(view, 1, "good", "other", of_trainer=False)
    assert view.score("bad") == Score()
    attest(view, 1, "me", "good")
    assert view.score("bad").failures == 1


def test_paying_a_trainer_says_nothing_of_how_the_payer_trains():
    view = attest(Reputation("me"), 5, "me", "payer", of_trainer=False)
    assert (view.trust("payer"), view.score("payer"), view.weighted_evidence("payer")) == (
        1,
        Score(),
        [],
    )


def test_trust_follows_money_and_failures_take_it_away():
    view = attest(Reputation("me"), 1, "me", "dear", price_wei=990)
    attest(view, 10, "me", "cheap", price_wei=1)
    assert view.trust("cheap") == pytest.approx(0.01)
    assert attest(view, 1, "me", "dear", Conduct.REJECTED).trust("dear") == 0


def test_hearsay_alone_proves_nobody_and_one_own_delivery_confirms_it():
    view = attest(Reputation("me", ["anchor"]), 20, "anchor", "t")
    assert view.score("t").mean > 0.9
    assert not view.score("t").is_proven
    assert attest(view, 1, "me", "t").score("t").is_proven


def test_fresh_praise_does_not_undo_a_failure_seen_at_first_hand():
    view = attest(Reputation("me", ["anchor"]), 1, "me", "t")
    attest(view, 1, "me", "t", Conduct.REJECTED)
    assert not attest(view, KEPT_OF_A_PAIR, "anchor", "t").score("t").is_proven


def test_all_hearsay_together_has_a_cap():
    view = Reputation("me", ["anchor"])
    for at in range(100):
        attest(view, 10, "anchor", f"t{at}")
        attest(view, 10, f"t{at}", f"u{at}")
    total = sum(view.score(subject).successes for subject in view.subjects())
    assert HEARSAY_TASKS / 2 < total <= HEARSAY_TASKS + 1e-6


@pytest.mark.parametrize("conduct", [each for each in Conduct if not each.is_proven])
def test_a_lapse_that_the_requester_could_have_caused_counts_only_for_that_requester(conduct):
    view = attest(Reputation("me", ["anchor"]), 9, "anchor", "t", conduct)
    assert view.score("t") == Score()
    assert attest(view, 1, "me", "t", conduct).score("t").failures > 0


def test_speed_is_the_median_and_one_own_measurement_outweighs_any_hearsay():
    view = Reputation("me", ["anchor"])
    for speed in (1, 2, 3, 4, 1e9):
        attest(view, 1, "anchor", "t", work_per_s=speed)
    assert view.score("t").work_per_s == 3
    assert attest(view, 1, "me", "t", work_per_s=50).score("t").work_per_s == 50


def test_a_pair_keeps_its_latest_statements():
    view = Reputation("me")
    kept = [make_evidence("me", "t", time=10 + at) for at in range(KEPT_OF_A_PAIR)]
    assert [view.add(each) for each in kept] == [[]] * KEPT_OF_A_PAIR
    older = make_evidence("me", "t", time=1)
    assert view.add(older) == [older]
    assert view.add(make_evidence("me", "t", time=99)) == kept[:1]
    assert len(view) == KEPT_OF_A_PAIR


def test_a_flood_evicts_itself():
    view = attest(Reputation("me", ["anchor"], max_kept=50), 5, "me", "t")
    attest(view, 5, "anchor", "t")
    dropped = []
    for at in range(500):
        dropped += view.add(make_evidence(f"flood {at}", f"name {at}", time=99))
        assert len(view) <= 50
    assert len(view) + len(dropped) == 510
    assert view.score("t").successes == 10
    assert len(view.subjects()) == len(view) - 9


@pytest.mark.parametrize("seed", range(5))
def test_a_view_depends_only_on_its_evidence_whatever_the_order_and_whatever_was_cached(seed):
    chance, names = random.Random(seed), ["me", *"abcdefg"]
    view, kept = Reputation("me", ["a"]), []
    for _ in range(60):
        if kept and chance.random() < 0.25:
            view.remove(kept.pop(chance.randrange(len(kept))))
        else:
            conduct = chance.choice([Conduct.DELIVERED] * 6 + list(Conduct))
            kept.append(make_evidence(*chance.sample(names, 2), conduct, time=chance.randrange(9)))
            view.add(kept[-1])
        fresh = Reputation("me", ["a"])
        for evidence in chance.sample(kept, len(kept)):
            fresh.add(evidence)
        for name in chance.sample(names, 4):
            ours, theirs = view.score(name), fresh.score(name)
            assert (ours.successes, ours.failures) == pytest.approx(
                (theirs.successes, theirs.failures)
            )
