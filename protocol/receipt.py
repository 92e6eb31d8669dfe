"""The receipt: all that is needed to check a result and explain its payments later."""

import json
from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from protocol.codec import Address, Count, Hash, Record, encode
from protocol.errors import PeerError, PeertuneError
from protocol.hashing import content_hash, digest
from protocol.identity import Identity, Keys, is_signed, network_id
from protocol.jsonform import from_json, to_json
from protocol.ledger import Task
from protocol.messages import Report, unseal
from protocol.rules import Rules
from protocol.task import Spec, task_id
from protocol.votes import Verdict, majority

ADAPTER_FILE = "adapter_model.safetensors"
CONFIG_FILE = "adapter_config.json"
RECEIPT_FILE = "receipt.json"


class ReceiptError(PeertuneError):
    """A receipt, or a file that it covers, is not what it should be."""


class ChainReference(Record, frozen=True):
    chain_id: Count
    market: Address
    deploy_block: Count
    deploy_block_hash: Hash
    local_rpc: str | None  # Only a loopback endpoint is named: others may hold a secret.

    @property
    def network_id(self) -> bytes:
        return network_id(self.chain_id, self.market, self.deploy_block_hash)


class TaskReceipt(Record, frozen=True):
    spec: Spec
    state: Task  # As the chain's events give it.
    reports: tuple[bytes, ...]  # The verifiers' signed `Report`s.


class FileHash(Record, frozen=True):
    name: Annotated[str, Meta(pattern=r"^\w[\w.-]{0,127}\Z")]
    blake3: Hash


class Receipt(Record, frozen=True):
    version: Literal[1]
    chain: ChainReference
    rules: Rules
    tasks: Annotated[tuple[TaskReceipt, ...], Meta(min_length=1)]  # The last one gave the files.
    identities: tuple[Identity, ...]
    files: tuple[FileHash, ...]
    signature: bytes = b""  # The requester's, over all of the above.

    def signed(self, keys: Keys) -> "Receipt":
        return replace(self, signature=keys.sign(self._statement()))

    def is_signed_by(self, peer_key: bytes) -> bool:
        return is_signed(peer_key, self._statement(), self.signature)

    def _statement(self) -> bytes:
        return digest("receipt", encode(replace(self, signature=b"")))

    def to_bytes(self) -> bytes:
        return json.dumps(to_json(self), indent=1).encode() + b"\n"


def parse_receipt(document: object, data: bytes) -> Receipt:
    """`document` is the JSON in `data`."""
    try:
        receipt = from_json(document, Receipt)
    except ValueError as error:
        raise ReceiptError(f"{RECEIPT_FILE} is not a version 1 receipt: {error}") from error
    # Compared with what the file holds, so that fields that a later release adds do not count.
    if _within(to_json(receipt), document) != data:
        raise ReceiptError(f"{RECEIPT_FILE} has been edited or reformatted")
    return receipt


def _within(canonical: object, document: object) -> bytes:
    def keep(ours: object, theirs: object) -> object:
        if isinstance(ours, dict) and isinstance(theirs, dict):
            return {key: keep(value, theirs[key]) for key, value in ours.items() if key in theirs}
        if isinstance(ours, list) and isinstance(theirs, list):
            return [keep(*pair) for pair in zip(ours, theirs, strict=True)]
        return ours

    return json.dumps(keep(canonical, document), indent=1).encode() + b"\n"


def check_receipt(receipt: Receipt, files: Mapping[str, bytes]) -> None:
    """Everything that can be checked without the chain. `files` holds those that exist."""
    network = receipt.chain.network_id
    _require(all(each.is_proven(network) for each in receipt.identities), "an identity is unproven")
    keys = {each.address: each.peer_key for each in receipt.identities}
    for part in receipt.tasks:
        requester_key = keys.get(part.state.terms.requester)
        signed = requester_key is not None and receipt.is_signed_by(requester_key)
        _require(signed, "the requester's signature does not match: the receipt was changed")
        _check_task(receipt, part)
        signed_votes(receipt, part)

    for file in receipt.files:
        _require(file.name in files, f"{file.name} is missing")
        _require(content_hash(files[file.name]) == file.blake3, f"{file.name} has been changed")
    last = receipt.tasks[-1].state
    if last.outcome == Verdict.ACCEPTED:
        assert last.commitment
        audited = FileHash(ADAPTER_FILE, last.commitment.adapter_hash)
        _require(audited in receipt.files, f"{ADAPTER_FILE} is not the adapter that was checked")


def _check_task(receipt: Receipt, part: TaskReceipt) -> None:
    task, chain = part.state, receipt.chain
    amounts = (task.terms.budget_wei, task.terms.fee_wei)
    _require(max(amounts) < 2**256, "an amount is out of range")
    _require(task.id == task_id(chain.chain_id, chain.market, task.terms), "the terms were changed")
    _require(part.spec.hash == task.terms.spec_hash, "the spec is not the one that was paid for")
    _require(task.outcome is not None, "the task is not settled")
    for check in task.checks:
        counted = majority(check.ballots, receipt.rules.group_size)
        _require(
            check.verdict in (counted, Verdict.UNDRAWN), "a verdict is not its votes' majority"
        )
    if task.outcome == Verdict.ACCEPTED:
        accepted = [check.verdict for check in task.checks].count(Verdict.ACCEPTED)
        whole = task.commitment is not None and accepted == task.terms.groups == len(task.checks)
        _require(whole, "the outcome does not follow from the verdicts")
    paid_in = sum(deposit.amount_wei for deposit in task.deposits)
    _require(paid_in == sum(paid.amount_wei for paid in task.payments), "the money does not add up")


def signed_votes(receipt: Receipt, part: TaskReceipt) -> dict[tuple[int, str], Report]:
    """The signed report of each seat that gave one, by group and address."""
    task, found = part.state, {}
    addresses = {each.peer_key: each.address for each in receipt.identities}
    for sealed in part.reports:
        try:
            signer, report = unseal(sealed, Report, receipt.chain.network_id)
        except PeerError as error:
            raise ReceiptError(f"a vote's signature does not hold: {error}") from error
        address = addresses.get(signer, "")
        _require(is_faithful(report, task, address), "a signed vote differs from the vote counted")
        found[report.group, address] = report
    return found


def is_faithful(report: Report, task: Task, address: str) -> bool:
    """Whether the report says what `address` revealed on this task."""
    if report.task != task.id or task.commitment is None or report.group >= len(task.checks):
        return False
    result = (task.commitment.log_root, task.commitment.adapter_hash)
    votes = [(seat.holder, seat.ballot) for seat in task.checks[report.group].seats]
    return (report.log_root, report.adapter_hash) == result and (address, report.ballot) in votes


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ReceiptError(fault)
