import json
import random

import pytest
from msgspec.structs import replace

from protocol.bounded_json import parse_json
from protocol.hashing import content_hash
from protocol.identity import Keys
from protocol.job_plan import JobPlan, Round
from protocol.jsonform import to_json
from protocol.ledger import (
    Attempt,
    Check,
    CheckPhase,
    Commitment,
    Deposit,
    Lapse,
    Payment,
    Phase,
    Purpose,
    Seat,
    Task,
)
from protocol.messages import Report, seal
from protocol.receipt import (
    ADAPTER_FILE,
    CONFIG_FILE,
    ChainReference,
    FileHash,
    Receipt,
    ReceiptError,
    TaskReceipt,
    check_receipt,
    parse_receipt,
    signed_votes,
)
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from protocol.task import task_id
from protocol.v1.pay import fair_terms
from protocol.votes import Ballot, Judgement, Reason, Verdict
from tests.protocol.samples import SEED, SPEC, flipped, keys_of, with_recipe

REQUESTER, TRAINER, STRANGER = map(keys_of, ("requester", "trainer", "stranger"))
VERIFIERS = [keys_of(f"verifier {number}") for number in range(3)]
CHAIN = ChainReference(31337, keys_of("market").address, 4, SEED, "http://127.0.0.1:1")
FILES = {ADAPTER_FILE: b"the adapter's bytes", CONFIG_FILE: b'{"r": 4}\n'}

FAIR = fair_terms(SPEC, DEVNET_TARIFF, DEVNET_RULES, REQUESTER.address, 2000, recheck=False)
TERMS = replace(FAIR, fee_wei=50)
COMMITMENT = Commitment(b"l" * 32, content_hash(FILES[ADAPTER_FILE]), SPEC.steps)
# The median gain is 5.5%, halfway to the target.
BALLOTS = [
    Ballot(Verdict.ACCEPTED, Reason.PASSED.value, 20, 2_000_000, after, witness=2**95)
    for after in (1_890_100, 1_889_900, 1_890_000)
]
SEATS = tuple(
    Seat(keys.address, False, True, ballot, Judgement.PAID)
    for keys, ballot in zip(VERIFIERS, BALLOTS, strict=True)
)
CHECK = Check(CheckPhase.DECIDED, 900, 9, SEATS, seed=SEED, verdict=Verdict.ACCEPTED)


def payments(base=800, bonus=100, bond=800, refund=950, paid=VERIFIERS):
    due = [
        *(Payment(keys.address, Purpose.FEE, 50) for keys in paid),
        Payment(TRAINER.address, Purpose.BASE, base),
        Payment(TRAINER.address, Purpose.BONUS, bonus),
        Payment(TRAINER.address, Purpose.BOND, bond),
        Payment(REQUESTER.address, Purpose.REFUND, refund),
    ]
    return tuple(payment for payment in due if payment.amount_wei)


TASK = Task(
    id=task_id(CHAIN.chain_id, CHAIN.market, TERMS),
    terms=TERMS,
    posted_block=5,
    phase=Phase.CLOSED,
    deadline=100 + TERMS.train_s,
    trainer=TRAINER.address,
    price_wei=800,
    commitment=COMMITMENT,
    trained_s=200,
    checks=(CHECK,),
    outcome=Verdict.ACCEPTED,
    quality_ppm=500_000,
    closed_at=901,
    deposits=(Deposit(REQUESTER.address, "budget", 2000), Deposit(TRAINER.address, "bond", 800)),
    payments=payments(),
    transactions=(b"x" * 32,),
)


def report(seat, keys=None, network=CHAIN.network_id, **changes):
    vote = Report(TASK.id, 0, COMMITMENT, BALLOTS[seat], "fine")
    return seal(replace(vote, **changes), keys or VERIFIERS[seat], network)


REPORTS = tuple(map(report, range(3)))
IDENTITIES = tuple(keys.identity(CHAIN.network_id) for keys in (REQUESTER, TRAINER, *VERIFIERS))
HASHES = tuple(FileHash(name, content_hash(data)) for name, data in FILES.items())
RECEIPT = Receipt(
    1,
    CHAIN,
    DEVNET_RULES,
    JobPlan(SPEC),
    (TaskReceipt(SPEC, TASK, REPORTS),),
    (Round((TASK.id,), COMMITMENT.adapter_hash),),
    IDENTITIES,
    HASHES,
).signed(REQUESTER)
TEXT = RECEIPT.to_bytes()


def verify(text, files=FILES):
    receipt = parse_receipt(parse_json(text), text)
    check_receipt(receipt, files)
    return receipt


def resigned(task=TASK, reports=REPORTS, spec=SPEC, signer=REQUESTER, **changes):
    is_accepted = task.outcome == Verdict.ACCEPTED and task.commitment
    rounds = (Round((task.id,), task.commitment.adapter_hash),) if is_accepted else ()
    parts = (TaskReceipt(spec, task, reports),)
    changed = replace(RECEIPT, course=JobPlan(spec), tasks=parts, rounds=rounds)
    return replace(changed, **changes).signed(signer).to_bytes()


def with_task(**changes):
    """With no reports, which would give the change away."""
    return resigned(replace(TASK, **changes), (), identities=IDENTITIES[:1])


def with_check(**changes):
    return with_task(checks=(replace(CHECK, **changes),))


def first_seat(**changes):
    return (replace(SEATS[0], **changes), *SEATS[1:])


def with_terms(**changes):
    terms = replace(TERMS, **changes)
    return with_task(terms=terms, id=task_id(CHAIN.chain_id, CHAIN.market, terms))


def impostor():
    keys = Keys(b"stranger")
    keys.address = VERIFIERS[0].address
    identities = (*IDENTITIES[:2], keys.identity(CHAIN.network_id), *IDENTITIES[3:])
    return resigned(reports=(report(0, keys),), identities=identities)


def test_an_honest_receipt_verifies_with_every_vote_signed():
    receipt = verify(TEXT)
    assert receipt == RECEIPT
    assert set(signed_votes(receipt, receipt.tasks[0])) == {(0, seat.holder) for seat in SEATS}


def test_a_vote_without_its_report_is_not_signed():
    receipt = verify(resigned(reports=REPORTS[1:]))
    assert set(signed_votes(receipt, receipt.tasks[0])) == {(0, seat.holder) for seat in SEATS[1:]}


def test_an_unproven_identity_signs_no_vote_even_in_an_unchecked_receipt():
    text = impostor()
    receipt = parse_receipt(json.loads(text), text)
    with pytest.raises(ReceiptError, match="no verifier has proven"):
        signed_votes(receipt, receipt.tasks[0])


def test_no_byte_of_the_receipt_can_change():
    """Every line's last characters, where its value ends, and a scattering of the others."""
    chance = random.Random(0)
    ends = [at for at, byte in enumerate(TEXT) if byte == ord("\n")]
    positions = {end - back for end in ends for back in (1, 2, 3) if end >= back}
    parsed = 0
    for position in sorted(positions.union(chance.sample(range(len(TEXT)), 1000))):
        text = flipped(TEXT, position, chance.choice([1, 1, 2, 32]))
        try:
            document = json.loads(text)
        except ValueError:
            continue
        parsed += 1
        with pytest.raises(ReceiptError):
            check_receipt(parse_receipt(document, text), FILES)
    assert parsed > 800


@pytest.mark.parametrize("name", FILES)
def test_no_byte_of_a_covered_file_can_change(name):
    data = FILES[name]
    for changed in [*(flipped(data, at) for at in range(len(data))), data + b"\0", data[:-1]]:
        with pytest.raises(ReceiptError, match=f"{name} has been changed"):
            check_receipt(RECEIPT, FILES | {name: changed})


@pytest.mark.parametrize("name", FILES)
def test_a_covered_file_must_exist(name):
    with pytest.raises(ReceiptError, match=f"{name} is missing"):
        check_receipt(RECEIPT, {other: data for other, data in FILES.items() if other != name})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"\n", b"\r\n"),
        (b'    "first_step": 0,\n', b""),
        (b'"version": 1,', b'"version": 2,\n "version": 1,'),
        (b'"alpha": 8.0', b'"alpha": 8'),
        (b'"accepted"', b'"Accepted"'),
        (b'"accepted"', b"1"),
        (b"0x6c6c", b"0x6C6c"),
    ],
    ids=["line ends", "a default dropped", "a field twice", "a number", "a name", "a code", "hex"],
)
def test_another_spelling_of_the_same_receipt_is_refused(old, new):
    with pytest.raises(ReceiptError, match="edited or reformatted"):
        verify(TEXT.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'{\n "version": 1', b'{\n "version": 2'),
        (b'"price_wei": 800', b'"price_wei": %d' % 2**256),
        (b'"kind": "bond"', b'"kind": "\\ud800"'),
        (b'"alpha": 8.0', b'"alpha": NaN'),
        (b'"group_size": 3', b'"group_size": 4'),
        (b'"appeal_size": 4', b'"appeal_size": 5'),
        (b'"name": "adapter_config', b'"name": "../adapter_config'),
        (TEXT, b"[]"),
    ],
    ids=["version", "amount", "surrogate", "nan", "group", "appeal", "path", "array"],
)
def test_a_value_outside_the_format_is_refused(old, new):
    with pytest.raises(ReceiptError, match=r"not a version [12] receipt"):
        verify(TEXT.replace(old, new))


def leaves(value, path=()):
    if isinstance(value, dict | list) and value:
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from leaves(value[key], (*path, key))
    else:
        yield path


def test_no_resigned_value_ends_in_another_kind_of_error():
    extremes = {int: [0, 2**53 - 1, 2**256 - 1], bool: [False, True], str: [None, "0x" + "aB" * 20]}
    refused = 0
    for *path, last in leaves(to_json(RECEIPT)):
        document = parent = json.loads(TEXT)
        for key in path:
            parent = parent[key]
        for extreme in extremes.get(type(parent[last]), []):
            parent[last] = extreme
            text = json.dumps(document, indent=1).encode() + b"\n"
            try:
                check_receipt(parse_receipt(document, text).signed(REQUESTER), FILES)
            except ReceiptError:
                refused += 1
    assert refused > 300


FORGED = Ballot(Verdict.FORGED, Reason.STEP.value, 5000)
REJECTING = tuple(replace(seat, ballot=FORGED) for seat in SEATS)
OTHER_ADAPTER = replace(COMMITMENT, adapter_hash=content_hash(b"another"))
REWRITTEN = {
    "signed by another": (resigned(signer=TRAINER), "requester's signature"),
    "no requester": (resigned(identities=IDENTITIES[1:]), "requester's signature"),
    "an identity twice": (resigned(identities=IDENTITIES * 2), "listed twice"),
    "a stranger's identity": (
        resigned(identities=(*IDENTITIES, STRANGER.identity(CHAIN.network_id))),
        "nobody in the task",
    ),
    "another network": (resigned(chain=replace(CHAIN, deploy_block_hash=bytes(32))), "not proven"),
    "another spec": (resigned(spec=with_recipe(rank=8)), "not the one that was paid for"),
    "other terms": (with_task(terms=replace(TERMS, bonus_ppm=0)), "terms were changed"),
    "other terms under a new id": (with_terms(bonus_ppm=0), "payments do not follow"),
    "terms that the spec belies": (with_terms(audited=False), "differ in audited"),
    "terms with no range of gains": (with_terms(min_gain_ppm=100_000), "not have been posted"),
    "a signed vote changed": (
        resigned(replace(TASK, checks=(replace(CHECK, seats=first_seat(ballot=BALLOTS[2])),))),
        "differs from the vote counted",
    ),
    "a report by a party": (resigned(reports=(report(0, REQUESTER),)), "differs from the vote"),
    "a report by another seat": (resigned(reports=(report(0, VERIFIERS[1]),)), "differs from"),
    "a report by an unknown key": (resigned(reports=(report(0, STRANGER),)), "no verifier has"),
    "a report by an impostor": (impostor(), "not proven"),
    "a report on another task": (resigned(reports=(report(0, task=SEED),)), "differs from"),
    "a report on another group": (resigned(reports=(report(0, group=1),)), "differs from"),
    "a report on another log": (
        resigned(reports=(report(0, commitment=replace(COMMITMENT, log_root=SEED)),)),
        "differs from",
    ),
    "a report on another choice": (
        resigned(reports=(report(0, commitment=replace(COMMITMENT, chosen_steps=5)),)),
        "differs from",
    ),
    "a report from another network": (resigned(reports=(report(0, network=SEED),)), "not hold"),
    "a report damaged": (resigned(reports=(flipped(REPORTS[0], 40),)), "does not hold"),
    "a report twice": (resigned(reports=REPORTS[:1] * 3), "listed twice"),
    "a seat counted twice": (with_check(seats=SEATS[:1] * 3), "counted twice"),
    "a seat twice, in lower case": (
        with_check(seats=first_seat(holder=SEATS[1].holder.lower())),
        "counted twice",
    ),
    "a seat held by the trainer": (with_check(seats=first_seat(holder=TRAINER.address)), "party"),
    "a fourth vote": (
        with_check(seats=(*SEATS, replace(SEATS[0], holder=STRANGER.address))),
        "more seats",
    ),
    "an appeal seat with no appeal": (with_check(seats=first_seat(on_appeal=True)), "more seats"),
    "a vote never committed": (with_check(seats=first_seat(committed=False)), "been revealed"),
    "an acceptance beyond the bound": (
        with_check(seats=first_seat(ballot=replace(BALLOTS[0], distance=1001))),
        "been revealed",
    ),
    "a verdict against the votes": (with_check(seats=REJECTING), "votes' majority"),
    "a verdict on one vote": (with_check(seats=SEATS[:1]), "votes' majority"),
    "a drawn group called undrawn": (with_check(verdict=Verdict.UNDRAWN), "votes' majority"),
    "a verdict still under appeal": (with_check(phase=CheckPhase.COMMITTING), "votes' majority"),
    "an honest seat unpaid": (
        with_task(
            checks=(replace(CHECK, seats=first_seat(judgement=Judgement.UNPAID)),),
            payments=payments(paid=VERIFIERS[1:], refund=1000),
        ),
        "judgement",
    ),
    "an acceptance after a rejection": (
        with_check(seats=REJECTING, verdict=Verdict.FORGED),
        "outcome does not follow",
    ),
    "a rejection after an acceptance": (with_task(outcome=Verdict.FORGED), "outcome does not"),
    "an acceptance with no check": (with_task(checks=(), commitment=None), "outcome does not"),
    "a group left out": (with_task(checks=()), "groups"),
    "a task still open": (with_task(phase=Phase.CHECKING), "not settled"),
    "the requester as trainer": (with_task(trainer=REQUESTER.address), "no trainer was hired"),
    "more steps than agreed": (
        with_task(commitment=replace(COMMITMENT, steps_done=21)),
        "more steps",
    ),
    "full pay for fewer steps": (
        with_task(commitment=replace(COMMITMENT, steps_done=18)),
        "payments do not follow",
    ),
    "a stall that cost no bond": (
        with_task(attempts=(Attempt(STRANGER.address, Lapse.STALLED, 99),)),
        "deposit is wrong: bond",
    ),
    "an attempt during the last one": (
        with_task(attempts=(Attempt(STRANGER.address, Lapse.DECLINED, 101),)),
        "does not fit",
    ),
    "a higher quality, paid for": (
        with_task(quality_ppm=10**6, payments=payments(bonus=200, refund=850)),
        "quality does not follow",
    ),
    "a lower base": (with_task(payments=payments(base=799, refund=951)), "payments do not"),
    "a lower bonus": (with_task(payments=payments(bonus=99, refund=951)), "payments do not"),
    "the bond kept": (with_task(payments=payments(bond=0, refund=1750)), "payments do not"),
    "money from nowhere": (with_task(payments=payments(refund=951)), "payments do not"),
    "a fee to a stranger": (
        with_task(payments=payments(paid=[STRANGER, *VERIFIERS[1:]])),
        "payments do not",
    ),
    "another price": (with_task(price_wei=799), "deposit is wrong: bond"),
    "a price over budget": (with_task(price_wei=1481), "over budget"),
    "an extra deposit": (with_task(deposits=TASK.deposits * 2), "unexplained"),
    "an appeal with no bond": (with_check(appellant=TRAINER.address), "no bond"),
    "another adapter, committed": (
        resigned(replace(TASK, commitment=OTHER_ADAPTER)),
        "differs from the vote counted",
    ),
    "another adapter, delivered": (
        resigned(files=(FileHash(ADAPTER_FILE, OTHER_ADAPTER.adapter_hash), HASHES[1])),
        "not the adapter that was checked",
    ),
    "the adapter left out": (resigned(files=HASHES[1:]), "not the adapter that was checked"),
    "the config left out": (resigned(files=HASHES[:1]), "left out"),
}


@pytest.mark.parametrize("change", REWRITTEN)
def test_a_requester_cannot_sign_what_the_rules_forbid(change):
    text, fault = REWRITTEN[change]
    with pytest.raises(ReceiptError, match=fault):
        verify(text)


def test_a_rejection_verifies_and_covers_no_adapter():
    refunds = (
        Payment(REQUESTER.address, Purpose.COMPENSATION, 650),
        Payment(REQUESTER.address, Purpose.REFUND, 2000),
    )
    rejected = replace(
        TASK,
        checks=(replace(CHECK, seats=REJECTING, verdict=Verdict.FORGED),),
        outcome=Verdict.FORGED,
        quality_ppm=0,
        payments=payments()[:3] + refunds,
    )
    assert verify(resigned(rejected, (), files=()), {}).tasks[0].state == rejected
    with pytest.raises(ReceiptError, match="no adapter was accepted"):
        verify(resigned(rejected, ()))
