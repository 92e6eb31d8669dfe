"""Everything that the contracts' events say, kept in memory."""

from collections import defaultdict

from protocol.deadlines import Head
from protocol.identity import Identity
from protocol.ledger import Event, Phase, Task, apply


class ChainState:
    def __init__(self, network_id: bytes) -> None:
        self.head = Head(0, 0)
        self.tasks: dict[bytes, Task] = {}
        self.open_tasks: dict[bytes, Task] = {}
        self.identities: dict[str, Identity] = {}
        self.addresses: dict[bytes, str] = {}  # By peer key.
        self.entered: set[str] = set()  # Those that have paid the trainers' entry fee.
        self._pools: defaultdict[bytes, set[str]] = defaultdict(set)
        self._owed: defaultdict[str, int] = defaultdict(int)
        self._network_id = network_id

    def pool(self, pool: bytes) -> set[str]:
        return set(self._pools.get(pool, ()))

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
            case "Left":
                self._pools[fields["pool"]].discard(fields["holder"])
            case "Paid":
                self._owed[fields["payee"]] += fields["amount_wei"]
            case "Withdrawn":
                self._owed[fields["payee"]] -= fields["amount_wei"]
        if "task" in fields:
            task = apply(self.tasks.get(fields["task"]), event)
            self.tasks[task.id] = self.open_tasks[task.id] = task
            if task.phase == Phase.CLOSED:
                del self.open_tasks[task.id]
