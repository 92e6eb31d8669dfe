"""A version 2 deployment, driven through its binding. Every event goes through the ledger."""

from collections import Counter
from contextlib import contextmanager
from copy import copy
from types import SimpleNamespace
from unittest.mock import patch

from bootstrap.deploy import deploy_v2
from contracts.artifact import V2_NAMES
from contracts.binding import decode_event
from contracts.binding_v2 import ContractsV2
from protocol.ledger import Phase
from protocol.money import COIN
from protocol.v2.ledger import apply
from protocol.v2.rules import RulesV2
from protocol.v2.state import CourtPhase
from protocol.v2.votes import SeatFault
from tests.contracts.evm import boa_chain
from tests.contracts.network import ENTRY, NOBODY, POOL, STAKE, Network

# No two times are the same, so a contract that used the wrong one would be caught.
RULES = RulesV2(
    min_seats=3,
    margin=3,
    stake_wei=STAKE,
    entry_wei=ENTRY,
    min_fee_wei=COIN // 1000,
    fee_gas=200_000,
    hold_wei_per_s=10**10,
    wait_s=250,
    unbond_s=700,
    open_s=600,
    accept_s=160,
    withdraw_s=500,
    reveal_s=190,
    grace_s=120,
    min_check_s=300,
    min_dispute_s=145,
)
SEATS = 9


class NetworkV2(Network):
    def __init__(self, chain, rules=RULES, seats=SEATS, old_registry=NOBODY):
        self.chain, self.rules = chain, rules
        self.tasks, self.owed, self.stakes = {}, Counter(), Counter()
        self.sent, self.gas, self.entered = [], [], set()
        self.penalties, self.burned = [], Counter()
        self.requester = self.account("second requester")
        self.market = deploy_v2(self._deployer(), rules, old_registry=old_registry).market
        self.calls = ContractsV2(chain.w3, self.market)
        self.registry = self.calls.addresses["Registry"]
        self.register("second requester")
        self.trainer = self.seated_trainer("second trainer")
        self.outsider = self.account("outsider")
        self.verifiers = [self.verifier(f"verifier {number}") for number in range(seats)]
        self.wait_for_seats()

    def wait_for_seats(self):
        self.chain.mine(1, self.rules.wait_s)

    def base_fee(self, amount_wei):
        context = self.chain._env.evm.vm.state.execution_context
        return patch.object(context, "_base_fee_per_gas", amount_wei)

    def small_pool(self, holders):
        pool = super().small_pool(holders)
        self.wait_for_seats()
        return pool

    def send(self, sender, call):
        mined = self.chain.send(sender, call.to, call.data, call.value_wei)
        self.gas.append((call.name, mined.gas))
        events = [decode_event(log, V2_NAMES) for log in mined.logs]
        for event in events:
            self._follow_money(event)
            if "task" in event.fields:
                task = apply(self.tasks.get(event.fields["task"]), event)
                self.tasks[task.id] = task
        return events

    def is_seated(self, holder, pool=POOL):
        return self.calls.read("Registry", "seats", pool, holder)[1]

    def rejoin(self, holder, pool=POOL):
        return self.send(holder, self.calls.join(pool, STAKE - self.stakes[pool, holder]))

    def assert_solvent(self):
        held = {task.id: unpaid_wei(task) for task in self.tasks.values()}
        assert all(held[task.id] == 0 for task in self.tasks.values() if task.outcome)
        assert self.chain.balance(self.market) == sum(held.values()) + self.owed.total()
        assert self.chain.balance(self.registry) == self.stakes.total() + self.burned.total()
        assert self.calls.read("Registry", "burned_wei") == self.burned.total()

    def assert_ledger_agrees(self):
        for task in self.tasks.values():
            assert self.calls.read("Market", "task_of", task.id)[0] == task.phase
            if task.phase == Phase.CHECKING:
                phase, verdict, _, round_, disputes, *_ = self.calls.read(
                    "Court", "check_of", task.id
                )
                check = task.check
                assert (CourtPhase(phase), verdict or None) == (check.phase, check.verdict)
                assert (round_, disputes) == (check.round, len(check.disputes))

    @contextmanager
    def rewound(self):
        penalties, burned = copy(self.penalties), copy(self.burned)
        try:
            with super().rewound():
                yield self
        finally:
            self.penalties, self.burned = penalties, burned

    def _follow_money(self, event):
        fields = SimpleNamespace(**event.fields)
        match event.name:
            case "Penalised":
                self.stakes[fields.pool, fields.holder] -= fields.burned_wei
                self.burned[fields.holder] += fields.burned_wei
                self.penalties.append((fields.holder, SeatFault(fields.judgement)))
            case "Released":
                self.stakes[fields.pool, fields.holder] -= fields.spent_wei
            case "Entered":
                self.burned[fields.account] += fields.fee_wei
                super()._follow_money(event)
            case _:
                super()._follow_money(event)


@contextmanager
def temporary_network(**options):
    """On the shared titanoboa chain, with the same draws whatever was deployed there before."""
    chain = boa_chain()
    with chain.anchor():
        chain.mine(10**6 - chain.head.block, 1_900_000_000 - chain.head.time)
        yield NetworkV2(chain, **options)


def unpaid_wei(task):
    deposited = sum(deposit.amount_wei for deposit in task.deposits)
    return deposited - sum(payment.amount_wei for payment in task.payments)
