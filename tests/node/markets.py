"""A chain state with named peers, whose tasks a test writes by hand."""

from msgspec.structs import replace

from node.chain.state import ChainState
from protocol.hashing import digest
from protocol.ledger import Event, Head, Phase, Task
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF, TRAINERS
from protocol.v1 import pay as pay_v1
from tests.protocol.samples import NETWORK, SPEC, keys_of


def address(name):
    return keys_of(name).address


def state_with(*names):
    """All of them are staked as trainers."""
    state = ChainState(NETWORK)
    state.head = Head(10, 1000)
    for name in names:
        identity = keys_of(name).identity(NETWORK)
        fields = {"account": address(name), "peer_key": identity.peer_key, "proof": identity.proof}
        state.apply(Event("Registered", fields, 1, b""))
        seat = {"pool": TRAINERS, "holder": address(name), "paid_wei": 1}
        state.apply(Event("Joined", seat, 1, b""))
    return state


def terms_of(requester):
    budget_wei = pay_v1.estimate(SPEC, DEVNET_TARIFF, DEVNET_RULES).budget_wei
    return pay_v1.fair_terms(
        SPEC, DEVNET_TARIFF, DEVNET_RULES, address(requester), budget_wei, recheck=False
    )


def add_task(state, requester, trainer=None, **changes):
    number = len(state.tasks)
    task = Task(digest("task", number), terms_of(requester), 1, Phase.OPEN, price_wei=10**15)
    if trainer is not None:
        task = replace(task, trainer=address(trainer), phase=Phase.CLOSED, closed_at=number)
    task = replace(task, **{"trained_s": 10} | changes)
    state.tasks[task.id] = task
    if task.phase != Phase.CLOSED:
        state.open_tasks[task.id] = task
    return task
