"""Targets in `protocol/v2/`: a log's summary and evidence, ballots, and receipts."""

from functools import partial

from msgspec.structs import replace

from node.store.evidence_files import _write_blocks, reading_blocks
from protocol.codec import encode
from protocol.errors import PeerError
from protocol.jsonform import from_json, to_json
from protocol.ledger import Commitment
from protocol.receipt import ReceiptError, ReceiptV2
from protocol.v2.fold_checks import TaskEnds, check_block_set
from protocol.v2.log import parse_summary, steps_in
from protocol.v2.terms import task_id
from tests.fuzz.cases import Case, Target
from tests.fuzz.damage import damage_bytes, damage_msgpack, damage_value
from tests.node.store.test_windowed_log import SPEC, START, train
from tests.protocol.v2 import test_ballots as ballots
from tests.protocol.v2 import test_receipt as receipt


def log_summary(chance, folder):
    summary = train(folder / str(chance.random()))[0].summary(b"")
    window = receipt.TASK.windows[0]
    task = replace(
        receipt.TASK,
        windows=tuple(replace(window, log_root=each.root) for each in summary.windows[:-1]),
        commitment=Commitment(summary.log_root, bytes(32), SPEC.steps),
    )

    def holds(_, found):
        return replace(found, groups=b"") == summary

    read = partial(parse_summary, spec=SPEC, task=task)
    yield Case(encode(summary), damage_msgpack, read, PeerError, holds)


def block_set(chance, folder):
    (log, fold), path = train(folder / str(chance.random())), folder / "blocks"
    window, blocks = chance.randrange(3), [0, 2]
    _write_blocks(log, window, steps_in(SPEC, window, SPEC.steps), [(blocks, path)])
    given = SPEC, log.summary(b""), TaskEnds([START], fold.state()), window, blocks

    def read(data):
        path.write_bytes(data)
        with reading_blocks(path, SPEC) as evidence:
            check_block_set(*given, *evidence)

    # Never a `ForgeryError`: damage on the way must not convict an honest trainer.
    valid = path.read_bytes()
    yield Case(valid, damage_bytes, read, PeerError, lambda data, _: data.startswith(valid))


def ballot_details(chance, folder):
    def read(details):
        return ballots.checked(replace(ballots.BALLOT, details=details))

    yield Case(ballots.BALLOT.details, damage_msgpack, read, PeerError)


def signed_receipt(chance, folder):
    """Its requester can sign anything, and work out the id of any terms."""

    def damage(chance, valid):
        while True:
            part, document = chance.choice(("rules", "tasks", "tasks", "tasks")), to_json(valid)
            try:
                damaged = damage_value(chance, document[part])
                changed = from_json(document | {part: damaged}, ReceiptV2)
            except ValueError:
                continue
            return replace(changed, tasks=tuple(map(with_fitting_id, changed.tasks)))

    def with_fitting_id(part):
        terms = replace(part.state.terms, requester=receipt.REQUESTER.address)
        chain, terms = receipt.RECEIPT.chain, replace(terms, spec_hash=part.spec.hash)
        fitting = task_id(chain.chain_id, chain.market, terms)
        return replace(part, state=replace(part.state, terms=terms, id=fitting))

    def read(value):
        receipt.check(value.signed(receipt.REQUESTER))

    yield Case(receipt.RECEIPT, damage, read, ReceiptError)


TARGETS = [
    Target("log-summary", log_summary, 3),
    Target("block-set", block_set, 3),
    Target("ballot-details", ballot_details, 10),
    Target("signed-receipt-v2", signed_receipt, 2),
]
