"""The typed binding: every call that a node makes, and every event that it reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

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

from contracts.artifact import NAMES, load_artifact
from contracts.rpc import ChainError, chain_errors
from protocol.identity import Identity
from protocol.ledger import Commitment, Event
from protocol.rules import Rules
from protocol.task import Terms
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


class Contracts:
    """The three contracts of one deployment.

    Reads block on the endpoint. The other methods only build a `Call`.
    """

    def __init__(self, w3: Web3, market: str) -> None:
        self.w3 = w3
        self._addresses = {"Market": market}
        self._addresses["Registry"] = to_checksum_address(self._read("Market", "registry")[0])
        self._addresses["Court"] = to_checksum_address(self._read("Market", "court")[0])
        self.rules = Rules(*self._read("Market", "rules")[0])

    def register(self, identity: Identity) -> Call:
        return self._call("Registry", "register", identity.peer_key, identity.proof)

    def join(self, pool: bytes, top_up_wei: int) -> Call:
        """Stake in a pool. An account's first seat as a trainer needs the entry fee on top."""
        return self._call("Registry", "join", pool, value_wei=top_up_wei)

    def leave(self, pool: bytes) -> Call:
        return self._call("Registry", "leave", pool)

    def unstake(self, pool: bytes) -> Call:
        return self._call("Registry", "unstake", pool)

    def post(self, terms: Terms) -> Call:
        return self._call("Market", "post", terms, value_wei=terms.budget_wei)

    def assign(self, terms: Terms, trainer: str, price_wei: int) -> Call:
        return self._call("Market", "assign", terms, trainer, price_wei)

    def accept(self, terms: Terms, price_wei: int, bond_wei: int) -> Call:
        return self._call("Market", "accept", terms, price_wei, value_wei=bond_wei)

    def decline(self, terms: Terms) -> Call:
        return self._call("Market", "decline", terms)

    def challenge(self, terms: Terms) -> Call:
        return self._call("Market", "challenge", terms)

    def answer(self, terms: Terms) -> Call:
        return self._call("Market", "answer", terms)

    def back_out(self, terms: Terms) -> Call:
        return self._call("Market", "back_out", terms)

    def commit(self, terms: Terms, commitment: Commitment) -> Call:
        return self._call("Market", "commit", terms, *msgspec.structs.astuple(commitment))

    def draw(self, terms: Terms, group: int) -> Call:
        return self._call("Court", "draw", terms, group)

    def commit_vote(self, terms: Terms, group: int, seat: int, commitment: bytes) -> Call:
        return self._call("Court", "commit_vote", terms, group, seat, commitment)

    def reveal_vote(self, terms: Terms, group: int, seat: int, ballot: Ballot, salt: bytes) -> Call:
        return self._call("Court", "reveal_vote", terms, group, seat, ballot, salt)

    def advance_check(self, terms: Terms, group: int) -> Call:
        return self._call("Court", "advance", terms, group)

    def appeal(self, terms: Terms, group: int) -> Call:
        bond_wei = self.rules.appeal_size * terms.fee_wei
        return self._call("Market", "appeal", terms, group, value_wei=bond_wei)

    def waive(self, terms: Terms) -> Call:
        return self._call("Market", "waive", terms)

    def cancel(self, terms: Terms) -> Call:
        return self._call("Market", "cancel", terms)

    def advance(self, terms: Terms) -> Call:
        return self._call("Market", "advance", terms)

    def withdraw(self) -> Call:
        return self._call("Market", "withdraw")

    def stake_wei(self, pool: bytes, holder: str) -> int:
        return int(self._read("Registry", "seats", pool, holder)[0][0])

    def logs(self, first_block: int, last_block: int, task: bytes | None = None) -> list[Log]:
        query: Any = {"fromBlock": first_block, "toBlock": last_block}
        query["address"] = list(self._addresses.values())
        if task is not None:
            # The Registry's events are indexed by pool, and anyone can name a pool after a task.
            query["address"].remove(self._addresses["Registry"])
            query["topics"] = [None, "0x" + task.hex()]
        with chain_errors(self.w3):
            found = self.w3.eth.get_logs(query)
        return [
            Log(
                block=log["blockNumber"],
                index=log["logIndex"],
                transaction=bytes(log["transactionHash"]),
                topics=b"".join(log["topics"]),
                data=bytes(log["data"]),
            )
            for log in found
        ]

    def _call(self, contract: str, name: str, *arguments: Any, value_wei: int = 0) -> Call:
        data = call_data(contract, name, *arguments)
        return Call(name, self._addresses[contract], data, value_wei)

    def _read(self, contract: str, name: str, *arguments: Any) -> tuple[Any, ...]:
        return read(self.w3, self._addresses[contract], contract, name, *arguments)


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


def decode_event(log: Log, contracts: tuple[str, ...] = NAMES) -> Event:
    entry = _events(contracts)[log.topics[:32]]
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
