import pytest
from msgspec.structs import replace

from protocol.attestations import (
    MAX_SEALED_BYTES,
    PAGE_ATTESTATIONS,
    WORK_UNIT,
    Attestation,
    AttestationPage,
    ChainBehindError,
    Conduct,
    Evidence,
    attestations_due,
    evidence_of,
)
from protocol.codec import decode, encode
from protocol.errors import PeerError
from protocol.ledger import Attempt, Lapse, Phase, Task
from protocol.messages import seal
from protocol.money import COIN
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from protocol.v1 import pay as pay_v1
from protocol.votes import Verdict
from tests.protocol.samples import NETWORK, SPEC, keys_of

REQUESTER, TRAINER, QUITTER, OUTSIDER = (keys_of(name).address for name in "abcd")
TERMS = pay_v1.fair_terms(SPEC, DEVNET_TARIFF, DEVNET_RULES, REQUESTER, COIN, recheck=False)
ID, WORK = b"t" * 32, 50 * WORK_UNIT
TRAINING = Task(
    ID,
    TERMS,
    1,
    Phase.TRAINING,
    trainer=TRAINER,
    price_wei=7,
    attempts=(Attempt(QUITTER, Lapse.STALLED, 100),),
)
DONE = replace(TRAINING, phase=Phase.CLOSED, outcome=Verdict.ACCEPTED, trained_s=10, closed_at=200)
ON_QUITTER = Attestation(ID, 0, QUITTER, Conduct.VANISHED)
ON_TRAINER = Attestation(ID, 1, TRAINER, Conduct.DELIVERED, 50)
ON_REQUESTER = Attestation(ID, 1, REQUESTER, Conduct.DELIVERED)


def due(task, author):
    return list(attestations_due(task, author, WORK))


def test_a_requester_attests_to_each_attempt_once_it_has_ended():
    assert due(TRAINING, REQUESTER) == [ON_QUITTER]
    assert due(DONE, REQUESTER) == [ON_QUITTER, ON_TRAINER]


def test_a_trainer_attests_only_to_a_requester_that_paid_it():
    assert due(DONE, TRAINER) == [ON_REQUESTER]
    assert due(replace(DONE, outcome=Verdict.FORGED), TRAINER) == []
    assert due(DONE, QUITTER) == due(DONE, OUTSIDER) == []


def test_the_chain_adds_the_time_the_price_and_the_duration():
    assert evidence_of(ON_TRAINER, REQUESTER, DONE) == Evidence(
        REQUESTER, TRAINER, ID, 1, Conduct.DELIVERED, 200, True, 7, WORK / 10
    )
    assert evidence_of(ON_REQUESTER, TRAINER, DONE) == Evidence(
        TRAINER, REQUESTER, ID, 1, Conduct.DELIVERED, 200, False, 7
    )


def test_evidence_of_a_lapse_is_the_same_whenever_it_is_read():
    expected = Evidence(REQUESTER, QUITTER, ID, 0, Conduct.VANISHED, 100)
    assert evidence_of(ON_QUITTER, REQUESTER, TRAINING) == expected
    assert evidence_of(ON_QUITTER, REQUESTER, DONE) == expected


def test_training_within_one_second_has_a_finite_speed():
    assert evidence_of(ON_TRAINER, REQUESTER, replace(DONE, trained_s=0)).work_per_s == WORK


@pytest.mark.parametrize("lapse", Lapse)
def test_only_a_lapse_that_a_requester_cannot_cause_is_proven(lapse):
    task = replace(TRAINING, attempts=(Attempt(QUITTER, lapse, 100),))
    (attestation,) = due(task, REQUESTER)
    conduct = evidence_of(attestation, REQUESTER, task).conduct
    assert conduct != Conduct.DELIVERED
    assert conduct.is_proven == (lapse in (Lapse.TIMED_OUT, Lapse.STALLED))


@pytest.mark.parametrize("outcome", Verdict)
def test_each_outcome_has_one_conduct_or_says_nothing_of_the_trainer(outcome):
    expected = {
        Verdict.ACCEPTED: [Conduct.DELIVERED],
        Verdict.UNHELPFUL: [Conduct.UNHELPFUL],
        Verdict.UNDRAWN: [Conduct.VANISHED],
        Verdict.UNDECIDED: [],
        Verdict.CANCELLED: [],
        Verdict.EXPIRED: [],
    }.get(outcome, [Conduct.REJECTED])
    task, borne_out = replace(DONE, outcome=outcome), []
    for conduct in Conduct:
        try:
            evidence = evidence_of(Attestation(ID, 1, TRAINER, conduct), REQUESTER, task)
        except PeerError:
            continue
        borne_out.append(evidence.conduct)
    assert borne_out == [each.conduct for each in due(task, REQUESTER)[1:]] == expected


@pytest.mark.parametrize(
    ("attestation", "author", "reason"),
    [
        (ON_TRAINER, OUTSIDER, "not between"),
        (ON_TRAINER, TRAINER, "not between"),
        (ON_REQUESTER, QUITTER, "not between"),
        (replace(ON_QUITTER, subject=TRAINER), REQUESTER, "not between"),
        (replace(ON_TRAINER, subject=TRAINER.lower()), REQUESTER, "not between"),
        (replace(ON_TRAINER, conduct=Conduct.REJECTED, work=0), REQUESTER, "contradicts"),
        (replace(ON_QUITTER, conduct=Conduct.DELIVERED), REQUESTER, "contradicts"),
        (replace(ON_QUITTER, subject=REQUESTER), QUITTER, "says more"),
        (replace(ON_QUITTER, work=1), REQUESTER, "says more"),
        (replace(ON_REQUESTER, work=1), TRAINER, "says more"),
    ],
)
def test_a_false_attestation_is_refused_for_good(attestation, author, reason):
    with pytest.raises(PeerError, match=reason) as raised:
        evidence_of(attestation, author, DONE)
    assert not isinstance(raised.value, ChainBehindError)


@pytest.mark.parametrize(("task", "attempt"), [(None, 0), (TRAINING, 1), (TRAINING, 2**53 - 1)])
def test_an_attempt_that_the_chain_does_not_show_may_only_be_news(task, attempt):
    with pytest.raises(ChainBehindError):
        evidence_of(replace(ON_TRAINER, attempt=attempt), REQUESTER, task)


def test_a_closed_task_has_no_further_attempt():
    with pytest.raises(PeerError):
        evidence_of(replace(ON_TRAINER, attempt=2), REQUESTER, DONE)


def test_the_largest_attestation_fits_a_page():
    *_, attestation = attestations_due(DONE, REQUESTER, 10**40)
    largest = replace(attestation, attempt=2**53 - 1)
    assert decode(encode(largest), Attestation) == largest
    assert len(seal(largest, keys_of("a"), NETWORK)) <= MAX_SEALED_BYTES


def test_a_page_is_bounded():
    full = AttestationPage((b"x" * MAX_SEALED_BYTES,) * PAGE_ATTESTATIONS, 1, 1)
    assert decode(encode(full), AttestationPage) == full
    for sealed in ((*full.sealed, b""), (b"x" * (MAX_SEALED_BYTES + 1),)):
        with pytest.raises(PeerError, match="malformed AttestationPage"):
            decode(encode(replace(full, sealed=sealed)), AttestationPage)
