"""The signed attestations that a node keeps, and the reputation that follows from them."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from node.chain.state import ChainState
from node.store.database import Database
from protocol.attestations import (
    MAX_SEALED_BYTES,
    PAGE_ATTESTATIONS,
    Attestation,
    AttestationPage,
    Evidence,
    evidence_of,
)
from protocol.codec import Count, TaggedRecord
from protocol.errors import PeerError
from protocol.messages import later_version, signed_for, unseal
from protocol.reputation import Reputation

MAX_CONTRADICTIONS = 1024
_Key = tuple[bytes, int, str]  # Task, attempt and author.


class UnknownAuthorError(PeerError):
    """An attestation's author has not registered, as a party does long before its attempt ends."""


class StoredAttestation(TaggedRecord, frozen=True):
    """A signed attestation, numbered in the order in which this node received it."""

    TAG = "KeptAttestation"

    number: Count
    sealed: bytes


@dataclass
class _Entry:
    """One author's attestations of one attempt. A second voids the first, and both are kept."""

    evidence: Evidence
    numbers: dict[Attestation, int]


class AttestationStore:
    """Validates attestations, stores them, and feeds them to `reputation`."""

    def __init__(
        self, database: Database, state: ChainState, network_id: bytes, reputation: Reputation
    ) -> None:
        self.reputation = reputation
        self._database = database
        self._state = state
        self._network_id = network_id
        self._entries: dict[_Key, _Entry] = {}
        self._contradicted: dict[_Key, None] = {}  # Oldest first.
        self._latest = 0
        for kept in database.all(StoredAttestation):
            self._latest = kept.number
            with suppress(PeerError):
                self._admit(*self._read(kept.sealed), kept.number)

    def has(self, task: bytes, attempt: int, author: str) -> bool:
        return (task, attempt, author) in self._entries

    def take(self, sealed: bytes) -> bool:
        """Store an attestation, and say if it is new. Raises `PeerError` if it is invalid."""
        attestation, evidence = self._read(sealed)
        entry = self._entries.get(_key(evidence))
        if entry and (attestation in entry.numbers or len(entry.numbers) > 1):
            return False
        # Rising with the chain, numbers stay ahead of peers' bookmarks even if the home is lost.
        self._latest = max(self._latest + 1, self._state.head.block << 16)
        # Stored first: on a full disk, what is admitted would never be asked for again.
        self._database.put(_name(self._latest), StoredAttestation(self._latest, sealed))
        self._admit(attestation, evidence, self._latest)
        return _key(evidence) in self._entries

    def page(self, after: int) -> AttestationPage:
        kept = self._database.all(
            StoredAttestation, start=_name(after + 1), limit=PAGE_ATTESTATIONS
        )
        last = kept[-1].number if kept else min(after, self._latest)
        return AttestationPage(tuple(each.sealed for each in kept), last, self._state.head.block)

    def _read(self, sealed: bytes) -> tuple[Attestation, Evidence]:
        if len(sealed) > MAX_SEALED_BYTES and not later_version(sealed):  # That may be longer.
            raise PeerError("the attestation is too long")
        state, network_id = self._state, self._network_id
        if (old := state.predecessor) and signed_for(sealed) == old.network_id:
            state, network_id = old, old.network_id  # Reputation outlasts an upgrade.
        peer_key, attestation = unseal(sealed, Attestation, network_id)
        author = state.addresses.get(peer_key)
        if author is None:
            raise UnknownAuthorError("the attestation's author has no proven identity")
        task = state.tasks.get(attestation.task)
        return attestation, evidence_of(attestation, author, task)

    def _admit(self, attestation: Attestation, evidence: Evidence, number: int) -> None:
        key = _key(evidence)
        if key not in self._entries:
            self._entries[key] = _Entry(evidence, {attestation: number})
            dropped = list(map(_key, self.reputation.add(evidence)))
        else:
            entry = self._entries[key]
            entry.numbers[attestation] = number
            if key not in self._contradicted:
                self.reputation.remove(entry.evidence)
                self._contradicted[key] = None
            surplus = max(len(self._contradicted) - MAX_CONTRADICTIONS, 0)
            dropped = list(islice(self._contradicted, surplus))
        numbers: list[int] = []
        for each in dropped:
            self._contradicted.pop(each, None)
            numbers += self._entries.pop(each).numbers.values()
        self._database.delete(StoredAttestation, list(map(_name, numbers)))


def _key(evidence: Evidence) -> _Key:
    return evidence.task, evidence.attempt, evidence.author


def _name(number: int) -> str:
    return f"{number:016}"
