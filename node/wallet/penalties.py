"""The penalties that have cost a verifier its seat, and whether it should come back by itself."""

from dataclasses import dataclass

from node.chain.state import ChainState
from protocol.money import format_coins
from protocol.rules import Rules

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


def recent_penalties(state: ChainState, address: str, pool: bytes) -> list[Penalty]:
    """List the account's penalties in the pool, oldest first, from the day before its latest."""
    found = [
        (task.closed_at, Penalty(task.id, deposit.kind, deposit.amount_wei))
        for task in state.tasks.values()
        if task.terms.pool == pool
        for deposit in task.deposits
        if deposit.payer == address and deposit.kind.startswith("penalty")
    ]
    found.sort(key=lambda each: each[0])
    return [penalty for time, penalty in found if time > found[-1][0] - _RECENT_S]


def why_not_rejoin(penalties: list[Penalty], rules: Rules) -> str | None:
    """Each return tops the stake up, so a node with a lasting fault must not keep returning."""
    if any(penalty.kind != _ABSENT for penalty in penalties):
        return "its checks may be faulty"
    if 2 * sum(penalty.amount_wei for penalty in penalties) >= rules.stake_wei:
        return "absences have cost it half a stake in a day"
    return None
