"""Holds what the contracts' events say of every account to the chain's own balances."""

from collections import Counter

from node.chain.follower import empty_state
from protocol.money import NOBODY


def read_state(reader, network, state=None):
    state = state or empty_state(network)
    head = reader.head()
    for log in reader.logs(state.head.block + 1, head.block):
        state.apply_log(log)
    state.head = head
    return state


def errors_wei(reader, network, movements, addresses, funds_wei):
    """Each is 0 if the books balance. `movements` are those that `peertune ledger --all` lists."""
    w3, state = reader.w3, read_state(reader, network)
    expected = Counter(dict.fromkeys(addresses, funds_wei))
    for move in movements:
        expected[move["account"]] += move["amount_wei"]
    for number in range(network.deploy_block, state.head.block + 1):
        for transaction in w3.eth.get_block(number)["transactions"]:
            receipt = w3.eth.get_transaction_receipt(transaction)
            expected[receipt["from"]] -= receipt["gasUsed"] * receipt["effectiveGasPrice"]

    by_task = Counter()
    for move in movements:
        if move["task"] and move["kind"] != "stake drawn on":
            by_task[move["task"]] += move["amount_wei"]
    owed = sum(map(state.owed_wei, [*addresses, NOBODY]))
    staked = sum(x.amount_wei for address in addresses for x in state.stakes(address).values())
    if network.version == 2:  # What is burned stays in the Registry.
        staked -= sum(x["amount_wei"] for x in movements if x["kind"] == "entry fee")
        staked += sum(x.amount_wei for address in addresses for x in state.burned(address))
    registry = reader.contracts.leave(bytes(32)).to
    return {
        "accounts": sum(
            abs(reader.balance_wei(each) + state.owed_wei(each) - expected[each])
            for each in addresses
        ),
        "tasks": sum(map(abs, by_task.values())),
        "market": abs(reader.balance_wei(network.market) - owed),
        "registry": abs(reader.balance_wei(registry) - staked),
    }
