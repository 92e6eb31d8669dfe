"""The money that a node keeps back, so that it can defend what it already has at stake."""

from node.chain.interface import Chain
from node.chain.state import ChainState
from node.wallet.stakes import DUTY_GAS
from protocol.ledger import Phase
from protocol.market import objection_wei
from protocol.task import Terms
from protocol.versions import AnyRules, AnyTask, AnyTerms

# A transaction must cover twice the gas price before it is sent, and the price may double first.
_GAS_HEADROOM = 4


def bonded_tasks(state: ChainState, address: str) -> list[AnyTask]:
    """List the open tasks that hold a bond of this trainer."""
    tasks = state.open_tasks.values()
    return [task for task in tasks if task.trainer == address and task.phase >= Phase.TRAINING]


def defence_wei(terms: AnyTerms, rules: AnyRules, gas_price_wei: int) -> int:
    """Return what a trainer may need beside its bond: gas, and an appeal or a dispute."""
    # A draw of four seats takes about as much gas as twenty windows, and as a group in version 1.
    draws = terms.groups if isinstance(terms, Terms) else -(-terms.seats // 4) + terms.windows // 20
    return _GAS_HEADROOM * DUTY_GAS * (1 + draws) * gas_price_wei + objection_wei(terms, rules)


def _deposit_wei(terms: AnyTerms, rules: AnyRules) -> int:
    return 0 if isinstance(terms, Terms) else objection_wei(terms, rules)


async def spare_wei(chain: Chain, address: str) -> int:
    """Return the balance, less what the node's tasks and votes may yet need. It can be negative."""
    state, rules = chain.state, chain.contracts.rules
    bonded = bonded_tasks(state, address)
    votes = sum(task.verifiers.count(address) for task in state.open_tasks.values())
    price_wei = await chain.gas_price_wei() if bonded or votes else 0
    bonds_wei = sum(defence_wei(task.terms, rules, price_wei) for task in bonded)
    posted = (x.terms for x in state.open_tasks.values() if x.terms.requester == address)
    kept_wei = bonds_wei + max((_deposit_wei(terms, rules) for terms in posted), default=0)
    return await chain.balance_wei() - kept_wei - _GAS_HEADROOM * DUTY_GAS * votes * price_wei
