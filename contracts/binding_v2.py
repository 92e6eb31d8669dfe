"""The typed binding of the version 2 contracts."""

from collections.abc import Iterable
from typing import Any

import msgspec
from eth_utils.address import to_checksum_address
from web3 import Web3

from contracts.binding import Call, call_data, read
from protocol.identity import Identity
from protocol.ledger import Commitment
from protocol.v2.deadlines import KeeperCall
from protocol.v2.rules import RulesV2
from protocol.v2.terms import TermsV2, bond_wei, dispute_cost_wei
from protocol.v2.votes import ClaimKind, JurorFinding, ShareBallot

_KEEPER_CALLS = {
    KeeperCall.DRAW_SEATS: ("Court", "draw"),
    KeeperCall.DRAW_JURY: ("Jury", "draw"),
    KeeperCall.ADVANCE_CHECK: ("Court", "advance"),
    KeeperCall.ADVANCE_JURY: ("Jury", "advance"),
    KeeperCall.ADVANCE_TASK: ("Market", "advance"),
}


class ContractsV2:
    """The four contracts of one deployment.

    Reads block on the endpoint. The other methods only build a `Call`.
    """

    def __init__(self, w3: Web3, market: str) -> None:
        self.w3 = w3
        self.addresses = {"Market": market}
        for name, named_by in (("Registry", "Market"), ("Court", "Market"), ("Jury", "Court")):
            self.addresses[name] = to_checksum_address(self.read(named_by, name.lower()))
        self.rules = RulesV2(*self.read("Market", "rules"))

    def register(self, identity: Identity) -> Call:
        return self.call("Registry", "register", identity.peer_key, identity.proof)

    def join(self, pool: bytes, top_up_wei: int) -> Call:
        """Stake in a pool. An account's first seat as a trainer needs the entry fee on top."""
        return self.call("Registry", "join", pool, value_wei=top_up_wei)

    def leave(self, pool: bytes) -> Call:
        return self.call("Registry", "leave", pool)

    def unstake(self, pool: bytes) -> Call:
        return self.call("Registry", "unstake", pool)

    def post(self, terms: TermsV2) -> Call:
        return self.call("Market", "post", terms, value_wei=terms.budget_wei)

    def assign(self, terms: TermsV2, trainer: str, price_wei: int) -> Call:
        return self.call("Market", "assign", terms, trainer, price_wei)

    def accept(self, terms: TermsV2, price_wei: int) -> Call:
        value_wei = bond_wei(terms, self.rules, price_wei)
        return self.call("Market", "accept", terms, price_wei, value_wei=value_wei)

    def decline(self, terms: TermsV2) -> Call:
        return self.call("Market", "decline", terms)

    def challenge(self, terms: TermsV2) -> Call:
        return self.call("Market", "challenge", terms)

    def answer(self, terms: TermsV2) -> Call:
        return self.call("Market", "answer", terms)

    def back_out(self, terms: TermsV2) -> Call:
        return self.call("Market", "back_out", terms)

    def commit_window(self, terms: TermsV2, window: int, log_root: bytes) -> Call:
        return self.call("Market", "commit_window", terms, window, log_root)

    def commit(self, terms: TermsV2, commitment: Commitment) -> Call:
        return self.call("Market", "commit", terms, *msgspec.structs.astuple(commitment))

    def commit_vote(self, terms: TermsV2, share: int, commitment: bytes) -> Call:
        return self.call("Court", "commit_vote", terms, share, commitment)

    def reveal_vote(self, terms: TermsV2, share: int, ballot: ShareBallot, salt: bytes) -> Call:
        return self.call("Court", "reveal_vote", terms, share, ballot, salt)

    def abstain_from_share(self, terms: TermsV2, share: int) -> Call:
        return self.call("Court", "abstain", terms, share)

    def dispute(
        self, terms: TermsV2, seen: int, kind: ClaimKind, shares: Iterable[int], claim: bytes
    ) -> Call:
        """Dispute the verdict that followed the task's first `seen` disputes."""
        value_wei = 0 if kind.is_download else dispute_cost_wei(terms, self.rules, kind)
        bits = sum(1 << share for share in set(shares))
        return self.call("Market", "dispute", terms, seen, kind, bits, claim, value_wei=value_wei)

    def commit_finding(self, terms: TermsV2, juror: int, commitment: bytes) -> Call:
        return self.call("Jury", "commit_finding", terms, juror, commitment)

    def reveal_finding(
        self, terms: TermsV2, juror: int, finding: JurorFinding, witness: int, salt: bytes
    ) -> Call:
        return self.call("Jury", "reveal_finding", terms, juror, finding, witness, salt)

    def abstain_from_jury(self, terms: TermsV2, juror: int) -> Call:
        return self.call("Jury", "abstain", terms, juror)

    def waive(self, terms: TermsV2, seen: int) -> Call:
        return self.call("Market", "waive", terms, seen)

    def cancel(self, terms: TermsV2) -> Call:
        return self.call("Market", "cancel", terms)

    def keep(self, terms: TermsV2, due: KeeperCall) -> Call:
        return self.call(*_KEEPER_CALLS[due], terms)

    def withdraw(self) -> Call:
        return self.call("Market", "withdraw")

    def call(self, contract: str, name: str, *arguments: Any, value_wei: int = 0) -> Call:
        data = call_data(f"v2/{contract}", name, *arguments)
        return Call(name, self.addresses[contract], data, value_wei)

    def read(self, contract: str, name: str, *arguments: Any) -> Any:
        """Return the first value that a view function gives."""
        return read(self.w3, self.addresses[contract], f"v2/{contract}", name, *arguments)[0]
