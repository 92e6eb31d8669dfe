"""The typed binding of the version 2 contracts."""

from collections.abc import Iterable

from eth_utils.address import to_checksum_address
from web3 import Web3

from contracts.binding import BaseContracts, Call, Contracts
from protocol.v2.deadlines import KeeperCall
from protocol.v2.rules import RulesV2
from protocol.v2.state import TaskV2
from protocol.v2.terms import TermsV2, dispute_cost_wei
from protocol.v2.votes import ClaimKind, JurorFinding, ShareBallot

_KEEPER_CALLS = {
    KeeperCall.DRAW_SEATS: ("Court", "draw"),
    KeeperCall.DRAW_JURY: ("Jury", "draw"),
    KeeperCall.ADVANCE_CHECK: ("Court", "advance"),
    KeeperCall.ADVANCE_JURY: ("Jury", "advance"),
    KeeperCall.ADVANCE_TASK: ("Market", "advance"),
}


class ContractsV2(BaseContracts):
    """The four contracts of a version 2 deployment."""

    version = 2

    def __init__(self, w3: Web3, market: str, predecessor: Contracts | None = None) -> None:
        super().__init__(w3, market)
        self.addresses["Jury"] = to_checksum_address(self.read("Court", "jury"))
        self.rules = RulesV2(*self.read("Market", "rules"))
        self.predecessor = predecessor

    def drawable_seats(self, pool: bytes, accepted_at: int, parties: Iterable[str]) -> int:
        """Count the seats that can be drawn for a task that its trainer accepts at this time."""
        return int(
            self.read("Registry", "pool_size", pool, accepted_at - self.rules.wait_s, list(parties))
        )

    def pool_seats(self, task: TaskV2) -> int:
        """Count the seats of a task's frozen pool. There is none until a trainer has committed."""
        if task.commitment is None or task.trainer is None:
            return 0
        return self.drawable_seats(
            task.terms.pool, task.accepted_at, [task.terms.requester, task.trainer]
        )

    def commit_window(self, terms: TermsV2, window: int, log_root: bytes) -> Call:
        return self.call("Market", "commit_window", terms, window, log_root)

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

    def keep(self, terms: TermsV2, due: KeeperCall) -> Call:
        return self.call(*_KEEPER_CALLS[due], terms)


AnyContracts = Contracts | ContractsV2
