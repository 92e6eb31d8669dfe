"""Everything that the contracts' events say, kept in memory."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic

from typing_extensions import TypeVar

from contracts.binding import Log, decode_event
from protocol import ledger
from protocol.identity import Identity
from protocol.ledger import Event, Head, Phase
from protocol.v2 import ledger as ledger_v2
from protocol.v2.votes import SeatFault
from protocol.versions import AnyTask

T_co = TypeVar("T_co", bound=AnyTask, default=AnyTask, covariant=True)
_LEDGERS: dict[int, Callable[[Any, Event], Any]] = {1: ledger.apply, 2: ledger_v2.apply}


@dataclass(frozen=True)
class BurnedStake:
    """A version 2 penalty. It passes through no task's money, so no task's record has it."""

    pool: bytes
    task: bytes
    fault: SeatFault
    amount_wei: int


@dataclass
class Stake:
    """What one account has locked in one pool, and when it can take it back."""

    amount_wei: int = 0
    free_at: int | None = None  # None while it is seated.


class ChainState(Generic[T_co]):
    """The tasks, identities, stakes and unclaimed payments of a network, as of the block `head`."""

    def __init__(
        self, network_id: bytes, version: int = 1, predecessor: "ChainState | None" = None
    ) -> None:
        self.network_id = network_id
        self.version = version
        self.predecessor = predecessor  # Its settled tasks are among `tasks` too.
        self.head = Head(0, 0)
        self.tasks: dict[bytes, T_co] = {}
        self.open_tasks: dict[bytes, T_co] = {}
        self.identities: dict[str, Identity] = {}
        self.addresses: dict[bytes, str] = {}  # By peer key.
        self.entered: set[str] = set()  # Those that have paid the trainers' entry fee.
        self._pools: defaultdict[bytes, set[str]] = defaultdict(set)
        self._stakes: defaultdict[str, dict[bytes, Stake]] = defaultdict(dict)
        self._owed: defaultdict[str, int] = defaultdict(int)
        self._burned: defaultdict[str, list[BurnedStake]] = defaultdict(list)

    def of_version(self, version: int) -> "ChainState":
        """Return the state of the contracts that a job of this version ran on."""
        return self.predecessor if self.predecessor and version != self.version else self

    def pool(self, pool: bytes) -> set[str]:
        return set(self._pools.get(pool, ()))

    def is_seated(self, pool: bytes, address: str) -> bool:
        return address in self._pools.get(pool, ())

    def stakes(self, address: str) -> Mapping[bytes, Stake]:
        """Return an account's stakes, by pool."""
        return {pool: x for pool, x in self._stakes.get(address, {}).items() if x.amount_wei}

    def owed_wei(self, address: str) -> int:
        return self._owed.get(address, 0)

    def burned(self, address: str) -> list[BurnedStake]:
        """List an account's version 2 penalties, oldest first."""
        return list(self._burned.get(address, ()))

    def apply_log(self, log: Log) -> None:
        event, old = decode_event(log), self.predecessor
        if old is None or log.version == self.version:
            self.apply(event)
            return
        old.apply(event)
        if event.name == "Entered":  # The Registry does not charge the entry fee again.
            self.entered.add(event.fields["account"])
        task: Any = old.tasks.get(event.fields.get("task", b""))
        if task is not None and task.phase == Phase.CLOSED:
            self.tasks[task.id] = task

    def apply(self, event: Event) -> None:
        fields = event.fields
        match event.name:
            case "Registered":
                identity = Identity(fields["account"], fields["peer_key"], fields["proof"])
                # Anyone can register any key. Only its holder can prove it, and only once.
                if identity.peer_key not in self.addresses and identity.is_proven(self.network_id):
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
            case "Released":
                self._stakes[fields["holder"]][fields["pool"]].amount_wei -= fields["spent_wei"]
            case "Penalised" if self.version == 2:
                pool, amount_wei = fields["pool"], fields["burned_wei"]
                self._stakes[fields["holder"]][pool].amount_wei -= amount_wei
                burned = BurnedStake(
                    pool, fields["cause"], SeatFault(fields["judgement"]), amount_wei
                )
                self._burned[fields["holder"]].append(burned)
            case "Penalised":
                pool = self.tasks[fields["task"]].terms.pool
                self._stakes[fields["holder"]][pool].amount_wei -= fields["amount_wei"]
            case "Paid":
                self._owed[fields["payee"]] += fields["amount_wei"]
            case "Withdrawn":
                self._owed[fields["payee"]] -= fields["amount_wei"]
        self.apply_to_task(event)

    def apply_to_task(self, event: Event) -> None:
        """Follow only the event's task, which needs no other event than that task's."""
        if "task" in event.fields:
            task = _LEDGERS[self.version](self.tasks.get(event.fields["task"]), event)
            self.tasks[task.id] = self.open_tasks[task.id] = task
            if task.phase == Phase.CLOSED:
                del self.open_tasks[task.id]
