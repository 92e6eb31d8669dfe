"""The penalties that have cost a verifier its seat, and whether it should come back by itself."""

from dataclasses import dataclass

from node.chain.state import BurnedStake, ChainState
from protocol.money import format_coins
from protocol.v2.votes import SeatFault
from protocol.versions import AnyRules

_RECENT_S = 86400
_ABSENT = "penalty: absent"


@dataclass(frozen=True)
class Penalty:
    """What one task took from a stake."""

    task: bytes
    kind: str
    amount_wei: int

    @property
    def description(self) -> str:
        fault = "missed the deadline for its vote" if self.kind == _ABSENT else "was outvoted"
        name, coins = self.task.hex()[:8], format_coins(self.amount_wei, 6)
        return f"this node {fault} on task {name}, which cost {coins} of its stake"


def penalty_kind(burned: BurnedStake) -> str:
    is_absence = burned.fault in (SeatFault.ABSENT, SeatFault.UNREVEALED)
    return _ABSENT if is_absence else f"penalty: {burned.fault.name.lower()}"


def recent_penalties(state: ChainState, address: str, pool: bytes) -> list[Penalty]:
    """List the account's penalties in the pool, oldest first, from the day before its latest."""
    found = [
        (task.closed_at, Penalty(task.id, deposit.kind, deposit.amount_wei))
        for task in state.tasks.values()
        if task.terms.pool == pool and state.version == 1
        for deposit in task.deposits
        if deposit.payer == address and deposit.kind.startswith("penalty")
    ]
    for burned in state.burned(address):
        if burned.pool == pool:
            time = state.tasks[burned.task].closed_at or state.head.time
            found.append((time, Penalty(burned.task, penalty_kind(burned), burned.amount_wei)))
    found.sort(key=lambda each: each[0])
    return [penalty for time, penalty in found if time > found[-1][0] - _RECENT_S]


def why_not_rejoin(penalties: list[Penalty], rules: AnyRules) -> str | None:
    """Each return tops the stake up, so a node with a lasting fault must not keep returning."""
    if any(penalty.kind != _ABSENT for penalty in penalties):
        return "its checks may be faulty"
    if 2 * sum(penalty.amount_wei for penalty in penalties) >= rules.stake_wei:
        return "absences have cost it half a stake in a day"
    return None
