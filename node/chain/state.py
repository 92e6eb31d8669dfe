"""Everything that the contracts' events say, kept in memory."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from protocol.identity import Identity
from protocol.ledger import Event, Head, Phase, Task, apply


@dataclass
class Stake:
    """What one account has locked in one pool, and when it can take it back."""

    amount_wei: int = 0
    free_at: int | None = None  # None while it is seated.


class ChainState:
    """The tasks, identities, stakes and unclaimed payments of a network, as of the block `head`."""

    def __init__(self, network_id: bytes) -> None:
        self.head = Head(0, 0)
        self.tasks: dict[bytes, Task] = {}
        self.open_tasks: dict[bytes, Task] = {}
        self.identities: dict[str, Identity] = {}
        self.addresses: dict[bytes, str] = {}  # By peer key.
        self.entered: set[str] = set()  # Those that have paid the trainers' entry fee.
        self._pools: defaultdict[bytes, set[str]] = defaultdict(set)
        self._stakes: defaultdict[str, dict[bytes, Stake]] = defaultdict(dict)
        self._owed: defaultdict[str, int] = defaultdict(int)
        self._network_id = network_id

    def pool(self, pool: bytes) -> set[str]:
        return set(self._pools.get(pool, ()))

    def is_seated(self, pool: bytes, address: str) -> bool:
        return address in self._pools.get(pool, ())

    def stakes(self, address: str) -> Mapping[bytes, Stake]:
        """Return an account's stakes, by pool."""
        return {pool: x for pool, x in self._stakes.get(address, {}).items() if x.amount_wei}

    def owed_wei(self, address: str) -> int:
        return self._owed.get(address, 0)

    def apply(self, event: Event) -> None:
        fields = event.fields
        match event.name:
            case "Registered":
                identity = Identity(fields["account"], fields["peer_key"], fields["proof"])
                # Anyone can register any key. Only its holder can prove it, and only once.
                if identity.peer_key not in self.addresses and identity.is_proven(self._network_id):
                    self.identities[identity.address] = identity
                    self.addresses[identity.peer_key] = identity.address
            case "Entered":
                self.entered.add(fields["account"])
            case "Joined":
                self._pools[fields["pool"]].add(fields["holder"])
                stake = self._stakes[fields["holder"]].setdefault(fields["pool"], Stake())
                stake.amount_wei, stake.free_at = stake.amount_wei + fields["paid_wei"], None
            case "Left":
                self._pools[fields["pool"]].discard(fields["holder"])
                self._stakes[fields["holder"]][fields["pool"]].free_at = fields["free_at"]
            case "Unstaked":
                self._stakes[fields["holder"]][fields["pool"]].amount_wei = 0
            case "Penalised":
                pool = self.tasks[fields["task"]].terms.pool
                self._stakes[fields["holder"]][pool].amount_wei -= fields["amount_wei"]
            case "Paid":
                self._owed[fields["payee"]] += fields["amount_wei"]
            case "Withdrawn":
                self._owed[fields["payee"]] -= fields["amount_wei"]
        if "task" in fields:
            task = apply(self.tasks.get(fields["task"]), event)
            self.tasks[task.id] = self.open_tasks[task.id] = task
            if task.phase == Phase.CLOSED:
                del self.open_tasks[task.id]
