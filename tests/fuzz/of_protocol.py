"""Targets in `protocol/`: what peers send, and receipts."""

import io
import json
from functools import cache, partial

import numpy as np
from msgspec.structs import replace

from node.common.files import LENGTH_BYTES, frame, read_frame
from node.results.read import read_receipt
from node.store.row_files import read_held_out_rows, read_training_rows, split_rows
from protocol import messages
from protocol.adapter import MalformedAdapterError, initial_weights, read_adapter, write_adapter
from protocol.attestations import Attestation
from protocol.codec import decode, encode
from protocol.errors import PeerError, UserError
from protocol.exact.architecture import NotCoveredError, read_architecture
from protocol.exact.vectors import KNOWN_STEPS
from protocol.grid import log_root
from protocol.jsonform import from_json, to_json
from protocol.log_encoding import to_entry
from protocol.merkle import MerkleTree
from protocol.money import format_coins, parse_coins
from protocol.opening import (
    BlockOpening,
    OpeningHeader,
    StepOpening,
    check_blocks,
    committed_step_roots,
    max_frame_bytes,
    opened_step,
)
from protocol.receipt import RECEIPT_FILE, Receipt, ReceiptError, check_receipt
from protocol.rows import commit_rows
from protocol.task import task_id
from protocol.v2 import messages as messages_v2
from tests.fuzz.cases import Case, Target
from tests.fuzz.damage import damage_bytes, damage_json, damage_msgpack, damage_text, damage_value
from tests.fuzz.records import all_records, make_record, name_of
from tests.protocol import test_opening as opening
from tests.protocol import test_receipt as receipt
from tests.protocol.samples import LAYOUT, NETWORK, SEED, SPEC, keys_of, make_row

_SENDER = keys_of("sender")
_SEALED = (
    *(messages.PoolRequest, messages.Announcement, messages.Bid, messages.Progress),
    *(messages.Report, Attestation, messages.ExactAnnouncement, messages.ExactInquiry),
    *(messages_v2.ExactInquiryV2, messages_v2.RowInquiry, messages_v2.ShareReport),
)
_honest_run = cache(opening.Run)


def msgpack_record(kind, chance, folder):
    record = make_record(chance, kind)
    assert decode(encode(record), kind) == record
    read = partial(decode, kind=kind)
    yield Case(encode(record), damage_msgpack, read, PeerError, lambda data, x: encode(x) == data)


def json_record(kind, chance, folder):
    def holds(given, value):  # As text, since NaN does not equal itself.
        return repr(from_json(json.loads(json.dumps(to_json(value))), kind)) == repr(value)

    record = make_record(chance, kind)
    assert from_json(to_json(record), kind) == record
    yield Case(to_json(record), damage_value, partial(from_json, kind=kind), ValueError, holds)


def envelope(chance, folder):
    message = make_record(chance, chance.choice(_SEALED))
    sealed = messages.seal(message, _SENDER, NETWORK)
    read = partial(messages.unseal, kind=type(message), network_id=NETWORK)

    def holds(data, value):
        return data == sealed and value == (_SENDER.peer_key, message)

    yield Case(sealed, damage_msgpack, read, PeerError, holds)


def signed_body(chance, folder):
    kind = chance.choice(_SEALED)

    def read(body):
        name, key = kind.TAG, _SENDER.peer_key
        signature = _SENDER.sign(messages._statement(name, NETWORK, key, body))
        sealed = messages.Envelope(messages.VERSION, name, NETWORK, key, body, signature)
        return messages.unseal(encode(sealed), kind, NETWORK)[1]

    body = encode(make_record(chance, kind))
    yield Case(body, damage_msgpack, read, PeerError, lambda data, value: encode(value) == data)


def identity_proof(chance, folder):
    identity = _SENDER.identity(NETWORK)

    def read(proof):
        if not replace(identity, proof=proof).is_proven(NETWORK):
            raise PeerError("unproven")

    yield Case(identity.proof, damage_bytes, read, PeerError, lambda x, _: x == identity.proof)


def receipt_file(chance, folder):
    def damage(chance, data):
        if chance.random() < 0.3:
            return damage_bytes(chance, data)
        return json.dumps(damage_value(chance, json.loads(data)), indent=1).encode() + b"\n"

    def read(data):
        (folder / RECEIPT_FILE).write_bytes(data)
        check_receipt(read_receipt(folder), receipt.FILES)

    yield Case(receipt.TEXT, damage, read, ReceiptError, lambda data, _: data == receipt.TEXT)


def signed_receipt(chance, folder):
    """Its requester can sign anything, and work out the id of any terms."""

    def damage(chance, valid):
        while True:
            part = chance.choice(("rules", "tasks", "tasks", "tasks", "chain", "identities"))
            document = to_json(valid)
            try:
                damaged = damage_value(chance, document[part])
                changed = from_json(document | {part: damaged}, Receipt)
            except ValueError:
                continue
            return replace(changed, tasks=tuple(map(with_fitting_id, changed.tasks)))

    def with_fitting_id(part):
        terms = replace(part.state.terms, requester=receipt.REQUESTER.address)
        state = replace(part.state, terms=replace(terms, spec_hash=part.spec.hash))
        fitting = task_id(receipt.CHAIN.chain_id, receipt.CHAIN.market, state.terms)
        return replace(part, state=replace(state, id=fitting))

    def read(value):
        check_receipt(value.signed(receipt.REQUESTER), receipt.FILES)

    # Without the reports and their signers, it is six times as quick to check.
    bare = from_json(json.loads(receipt.with_task()), Receipt)
    yield Case(chance.choice((receipt.RECEIPT, *[bare] * 5)), damage, read, ReceiptError)


def opening_file(chance, folder):
    run, step = _honest_run(), chance.randrange(SPEC.steps)
    records = [OpeningHeader(b"".join(run.roots), b""), *run.blocks, run.steps[step]]

    def damage(chance, data):
        if chance.random() < 0.2:
            return damage_bytes(chance, data)
        frames = list(map(frame, records))
        at = chance.choice((0, -1, chance.randrange(len(frames))))
        body = damage_msgpack(chance, encode(records[at]))
        frames[at] = len(body).to_bytes(LENGTH_BYTES) + body
        return b"".join(frames)

    def read(data):
        take = partial(read_frame, io.BytesIO(data), max_bytes=max_frame_bytes(SPEC))
        roots = committed_step_roots(take(OpeningHeader), SPEC.steps, log_root(run.roots))
        blocks = [take(BlockOpening) for _ in roots]
        check_blocks(SPEC, opening.BLOCKS, opening.START, run.end, roots, blocks)
        weights, _ = opened_step(SPEC, step, roots[step], take(StepOpening), opening.START)
        return blocks, to_entry(weights, SPEC.recipe.precision)

    # Never a `ForgeryError`: damage on the way must not convict an honest trainer.
    committed = (run.blocks, run.steps[step].weights)
    data = b"".join(map(frame, records))
    yield Case(data, damage, read, PeerError, lambda _, value: value == committed)


def adapter(chance, folder):
    def damage(chance, data):
        if chance.random() < 0.4:
            return damage_bytes(chance, data)
        end = 8 + int.from_bytes(data[:8], "little")
        header = damage_json(chance, data[8:end])
        return len(header).to_bytes(8, "little") + header + data[end:]

    def holds(data, weights):
        again = read_adapter(LAYOUT, write_adapter(LAYOUT, weights))
        return np.isfinite(weights).all() and again.tobytes() == weights.tobytes()

    data = write_adapter(LAYOUT, initial_weights(LAYOUT, chance.randrange(100)))
    yield Case(data, damage, partial(read_adapter, LAYOUT), MalformedAdapterError, holds)


def merkle_proof(chance, folder):
    leaves = [chance.randbytes(32) for _ in range(chance.randint(1, 70))]
    tree = MerkleTree.whole(leaves)
    indices = chance.sample(range(len(leaves)), chance.randint(1, min(5, len(leaves))))
    valid = ({index: leaves[index] for index in indices}, tree.prove(indices))

    def damage(chance, valid):
        shown, proof = valid
        if chance.random() < 0.5:
            return shown, damage_bytes(chance, proof)
        return {index + chance.randint(-2, 2): leaf for index, leaf in shown.items()}, proof

    def read(given):
        return MerkleTree(len(leaves), *given).root

    yield Case(valid, damage, read, PeerError, lambda x, root: (root == tree.root) == (x == valid))


def row_bundle(chance, folder):
    rows = [make_row(number, chance.randint(2, 9)) for number in range(2 * chance.randint(4, 12))]
    data, bundle = commit_rows([rows[start : start + 2] for start in range(0, len(rows), 2)])
    spec, whole = replace(SPEC, data=data), folder / "rows"
    whole.write_bytes(encode(bundle))
    readers = {folder / "training": read_training_rows, folder / "held-out": read_held_out_rows}
    training, held_out = readers
    split_rows(whole, SEED, {spec: training}, held_out)
    path = chance.choice(list(readers))
    valid = path.read_bytes()

    def read(data):
        path.write_bytes(data)
        return readers[path](path, spec, SEED)

    yield Case(valid, damage_msgpack, read, PeerError, lambda data, _: data == valid)


def coins(chance, folder):
    def holds(text, amount_wei):
        return parse_coins(format_coins(amount_wei)) == amount_wei

    yield Case(format_coins(chance.getrandbits(70)), damage_text, parse_coins, UserError, holds)


def exact_architecture(chance, folder):
    known = chance.choice(KNOWN_STEPS)
    shapes = known.architecture.tensor_shapes()

    def damage(chance, valid):
        while True:
            if isinstance(config := damage_value(chance, valid), dict):  # As its reader ensures.
                return config

    def holds(config, architecture):
        found = architecture.tensor_shapes().items()
        return found <= shapes.items() and np.isfinite(architecture.rotary.tables(3)).all()

    read = partial(read_architecture, shapes=shapes)
    yield Case(dict(known.config), damage, read, NotCoveredError, holds)


RECORD_TARGETS = [
    Target(f"{form}:{name_of(kind)}", partial(cases, kind), 1)
    for kind in all_records()
    for form, cases in (("msgpack", msgpack_record), ("json", json_record))
]
TARGETS = [
    Target("envelope", envelope, 10),
    Target("signed-body", signed_body, 10),
    Target("identity-proof", identity_proof, 3),
    Target("receipt", receipt_file, 3),
    Target("signed-receipt", signed_receipt, 2),
    Target("opening", opening_file, 4),
    Target("adapter", adapter, 20),
    Target("merkle-proof", merkle_proof, 20),
    Target("row-bundle", row_bundle, 3),
    Target("coins", coins, 10),
    Target("exact-architecture", exact_architecture, 20),
]
