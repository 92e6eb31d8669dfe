"""The typed binding: every call that a node makes, and every event that it reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import msgspec
from eth_abi.abi import decode as abi_decode
from eth_abi.abi import encode as abi_encode
from eth_utils.abi import (
    event_abi_to_log_topic,
    function_abi_to_4byte_selector,
    get_abi_input_types,
    get_abi_output_types,
)
from eth_utils.address import to_checksum_address
from web3 import Web3

from contracts.artifact import NAMES, V2_NAMES, load_artifact
from contracts.rpc import ChainError, chain_errors
from protocol.identity import Identity
from protocol.ledger import Commitment, Event
from protocol.rules import Rules
from protocol.task import Terms
from protocol.versions import AnyTerms
from protocol.votes import Ballot


@dataclass(frozen=True)
class Call:
    """A call to a contract, encoded and ready to be signed and sent."""

    name: str
    to: str
    data: bytes
    value_wei: int = 0


@dataclass(frozen=True)
class Log:
    """An event as the chain gave it."""

    block: int
    index: int
    transaction: bytes
    topics: bytes
    data: bytes
    version: int = 1  # Of the contract that it came from.


class BaseContracts:
    """The contracts of one deployment, with the calls that every version has.

    Reads block on the endpoint. The other methods only build a `Call`.
    """

    version: ClassVar[int]
    predecessor: "Contracts | None" = None  # The deployment that this one replaced.

    def __init__(self, w3: Web3, market: str) -> None:
        self.w3 = w3
        self.addresses = {"Market": market}
        for name in ("Registry", "Court"):
            self.addresses[name] = to_checksum_address(self.read("Market", name.lower()))

    def register(self, identity: Identity) -> Call:
        return self.call("Registry", "register", identity.peer_key, identity.proof)

    def join(self, pool: bytes, top_up_wei: int) -> Call:
        """Stake in a pool. An account's first seat as a trainer needs the entry fee on top."""
        return self.call("Registry", "join", pool, value_wei=top_up_wei)

    def leave(self, pool: bytes) -> Call:
        return self.call("Registry", "leave", pool)

    def unstake(self, pool: bytes) -> Call:
        return self.call("Registry", "unstake", pool)

    def post(self, terms: AnyTerms) -> Call:
        return self.call("Market", "post", terms, value_wei=terms.budget_wei)

    def assign(self, terms: AnyTerms, trainer: str, price_wei: int) -> Call:
        return self.call("Market", "assign", terms, trainer, price_wei)

    def accept(self, terms: AnyTerms, price_wei: int, bond_wei: int) -> Call:
        return self.call("Market", "accept", terms, price_wei, value_wei=bond_wei)

    def decline(self, terms: AnyTerms) -> Call:
        return self.call("Market", "decline", terms)

    def challenge(self, terms: AnyTerms) -> Call:
        return self.call("Market", "challenge", terms)

    def answer(self, terms: AnyTerms) -> Call:
        return self.call("Market", "answer", terms)

    def back_out(self, terms: AnyTerms) -> Call:
        return self.call("Market", "back_out", terms)

    def commit(self, terms: AnyTerms, commitment: Commitment) -> Call:
        return self.call("Market", "commit", terms, *msgspec.structs.astuple(commitment))

    def cancel(self, terms: AnyTerms) -> Call:
        return self.call("Market", "cancel", terms)

    def advance(self, terms: AnyTerms) -> Call:
        return self.call("Market", "advance", terms)

    def withdraw(self) -> Call:
        return self.call("Market", "withdraw")

    def stake_wei(self, pool: bytes, holder: str) -> int:
        return int(self.read("Registry", "seats", pool, holder)[0])

    def logs(self, first_block: int, last_block: int, task: bytes | None = None) -> list[Log]:
        """Fetch one task's events, or else all of this deployment's and its predecessor's."""
        versions = dict.fromkeys(self.addresses.values(), self.version)
        query: Any = {"fromBlock": first_block, "toBlock": last_block}
        if task is not None:
            # The Registry's events are indexed by pool, and anyone can name a pool after a task.
            del versions[self.addresses["Registry"]]
            query["topics"] = [None, "0x" + task.hex()]
        elif self.predecessor is not None:
            versions |= dict.fromkeys(self.predecessor.addresses.values(), self.predecessor.version)
        with chain_errors(self.w3):
            found = self.w3.eth.get_logs(query | {"address": list(versions)})
        return [
            Log(
                block=log["blockNumber"],
                index=log["logIndex"],
                transaction=bytes(log["transactionHash"]),
                topics=b"".join(log["topics"]),
                data=bytes(log["data"]),
                version=versions.get(log["address"], self.version),
            )
            for log in found
        ]

    def call(self, contract: str, name: str, *arguments: Any, value_wei: int = 0) -> Call:
        data = call_data(self._artifact(contract), name, *arguments)
        return Call(name, self.addresses[contract], data, value_wei)

    def read(self, contract: str, name: str, *arguments: Any) -> Any:
        """Return the first value that a view function gives."""
        return read(self.w3, self.addresses[contract], self._artifact(contract), name, *arguments)[
            0
        ]

    def _artifact(self, contract: str) -> str:
        return contract if self.version == 1 else f"v{self.version}/{contract}"


class Contracts(BaseContracts):
    """The three contracts of a version 1 deployment."""

    version = 1

    def __init__(self, w3: Web3, market: str) -> None:
        super().__init__(w3, market)
        self.rules = Rules(*self.read("Market", "rules"))

    def draw(self, terms: Terms, group: int) -> Call:
        return self.call("Court", "draw", terms, group)

    def commit_vote(self, terms: Terms, group: int, seat: int, commitment: bytes) -> Call:
        return self.call("Court", "commit_vote", terms, group, seat, commitment)

    def reveal_vote(self, terms: Terms, group: int, seat: int, ballot: Ballot, salt: bytes) -> Call:
        return self.call("Court", "reveal_vote", terms, group, seat, ballot, salt)

    def advance_check(self, terms: Terms, group: int) -> Call:
        return self.call("Court", "advance", terms, group)

    def appeal(self, terms: Terms, group: int) -> Call:
        bond_wei = self.rules.appeal_size * terms.fee_wei
        return self.call("Market", "appeal", terms, group, value_wei=bond_wei)

    def waive(self, terms: Terms) -> Call:
        return self.call("Market", "waive", terms)


def read(w3: Web3, address: str, contract: str, name: str, *arguments: Any) -> tuple[Any, ...]:
    """Call a view function of the `contract` at `address`."""
    request: Any = {"to": address, "data": call_data(contract, name, *arguments)}
    with chain_errors(w3):
        answer = w3.eth.call(request)
    if not answer:
        raise ChainError(f"This chain has no peertune contract at {address}.")
    return abi_decode(get_abi_output_types(_entry(contract, name)), answer)


def call_data(contract: str, name: str, *arguments: Any) -> bytes:
    entry = _entry(contract, name)
    return function_abi_to_4byte_selector(entry) + _encode(entry, arguments)


def deployment_data(contract: str, *arguments: Any) -> bytes:
    artifact = load_artifact(contract)
    constructor = next(entry for entry in artifact.abi if entry["type"] == "constructor")
    return artifact.bytecode + _encode(constructor, arguments)


def decode_event(log: Log, contracts: tuple[str, ...] | None = None) -> Event:
    entry = _events(contracts or (V2_NAMES if log.version == 2 else NAMES))[log.topics[:32]]
    fields: dict[str, Any] = {}
    for indexed, data in ((True, log.topics[32:]), (False, log.data)):
        inputs = [item for item in entry["inputs"] if item["indexed"] == indexed]
        part: Any = {**entry, "inputs": inputs}
        values = abi_decode(get_abi_input_types(part), data)
        for item, value in zip(inputs, values, strict=True):
            fields[item["name"]] = _checksummed(value)
    return Event(entry["name"], fields, log.block, log.transaction)


def _checksummed(value: Any) -> Any:
    """Checksum the addresses in a value. No event holds a string, so every `str` is one."""
    if isinstance(value, tuple):
        return tuple(map(_checksummed, value))
    return to_checksum_address(value) if isinstance(value, str) else value


def _encode(entry: Any, arguments: Sequence[Any]) -> bytes:
    values = [
        msgspec.structs.astuple(value) if isinstance(value, msgspec.Struct) else value
        for value in arguments
    ]
    return abi_encode(get_abi_input_types(entry), values)


@cache
def _entry(contract: str, name: str) -> Any:
    return next(entry for entry in load_artifact(contract).abi if entry.get("name") == name)


@cache
def _events(contracts: tuple[str, ...]) -> Mapping[bytes, Any]:
    entries: list[Any] = [entry for name in contracts for entry in load_artifact(name).abi]
    return {event_abi_to_log_topic(entry): entry for entry in entries if entry["type"] == "event"}
