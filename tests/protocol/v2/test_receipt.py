"""A stored receipt: a simulated job of two windows, in which a jury dismissed a false objection."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from protocol.identity import Keys
from protocol.ledger import Purpose
from protocol.receipt import ReceiptError, check_receipt, parse_receipt
from protocol.v2.collusion import collusion_odds
from protocol.v2.votes import JuryOutcome
from protocol.votes import Verdict

TEXT = Path(__file__).with_name("receipt.json").read_bytes()
RECEIPT = parse_receipt(json.loads(TEXT), TEXT)
REQUESTER = Keys(b"requester")
TASK = RECEIPT.tasks[0].state


def check(receipt):
    check_receipt(receipt, {}, [file.name for file in receipt.files])


def with_task(**changes):
    part = replace(RECEIPT.tasks[0], state=replace(TASK, **changes))
    return replace(RECEIPT, tasks=(part,)).signed(REQUESTER)


def with_dispute(**changes):
    disputes = (replace(TASK.check.disputes[0], **changes),)
    return {"check": replace(TASK.check, disputes=disputes)}


def moved(source, target):
    change = {source: -1, target: 1}
    payments = (
        replace(x, amount_wei=x.amount_wei + change.pop(x.purpose, 0)) for x in TASK.payments
    )
    return {"payments": tuple(payments)}


def test_it_holds_and_gives_its_small_pools_odds():
    check(with_task())
    odds = collusion_odds(RECEIPT.history, RECEIPT.rules)[0]
    assert (odds.seats, odds.colluders, odds.wrong_verdict) == (4, 1, 0)
    assert 0.3 < odds.catch_chance_one_step < 0.7


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"outcome": Verdict.FORGED}, "the outcome does not follow"),
        (with_dispute(outcome=JuryOutcome.UPHELD), "a ruling does not follow"),
        ({"check": replace(TASK.check, gain_ppm=999_999)}, "the gain does not follow"),
        ({"payments": TASK.payments[1:]}, "not what was paid in"),
        (moved(Purpose.BASE, Purpose.REFUND), "the pay does not follow"),
        (moved(Purpose.REFUND, Purpose.FEE), "the pay does not follow"),
        ({"trainer": TASK.verifiers[0]}, "a party checked its own task|belongs to nobody"),
        ({"windows": ()}, "windows do not hold the steps"),
    ],
)
def test_its_requester_cannot_sign_another_story(changes, fault):
    with pytest.raises(ReceiptError, match=fault):
        check(with_task(**changes))
