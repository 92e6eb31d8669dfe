"""A network's tasks and movements of money, read afresh from the chain's events."""

from collections.abc import Iterator
from pathlib import Path

from bootstrap.network_file import read_network_file
from contracts.binding import decode_event
from node.chain.follower import reader_for
from node.chain.state import ChainState
from node.common.summaries import Json, amount, summarise_task
from node.store.home import Home
from protocol.errors import UserError
from protocol.jsonform import to_json
from protocol.ledger import Event, Task

MOVEMENT_FIELDS = ("block", "transaction", "task", "account", "kind", "amount", "amount_wei")


def read_history(home: Home, network_file: Path | None, *, everyone: bool) -> Json:
    """Read one account's tasks and movements of money, or everyone's.

    An amount is negative when the account put it in. Gas is not in the events, so not here.
    """
    if network_file is None and not home.network_file.exists():
        raise UserError(f"{home.path} has not joined a network. Pass --home or --join.")
    network = read_network_file(network_file or home.network_file)
    address = None if everyone or network_file else home.key().address
    reader, state = reader_for(network), ChainState(network.id)
    movements = []
    for log in reader.logs(network.deploy_block, reader.head().block):
        event = decode_event(log)
        task_id = event.fields.get("task")
        before = state.tasks.get(task_id or b"")
        state.apply(event)
        movements += [
            {"block": event.block, "transaction": to_json(event.transaction)}
            | {"task": to_json(task_id), "account": account, "kind": kind}
            | amount("amount", amount_wei)
            for account, kind, amount_wei in _movements(
                event, before, state.tasks.get(task_id or b"")
            )
            if address in (None, account) and amount_wei
        ]
    paid_in = {movement["task"] for movement in movements}
    tasks = [
        summarise_task(task, {})
        for task in state.tasks.values()
        if address is None or task.involves(address) or to_json(task.id) in paid_in
    ]
    return {"address": address, "tasks": tasks, "movements": movements}


def _movements(
    event: Event, before: Task | None, after: Task | None
) -> Iterator[tuple[str, str, int]]:
    fields = event.fields
    if event.name == "Joined":
        yield fields["holder"], "stake", -fields["paid_wei"]
    elif event.name == "Entered":
        yield fields["account"], "entry fee", -fields["fee_wei"]
    elif event.name == "Unstaked":
        yield fields["holder"], "stake returned", fields["amount_wei"]
    elif event.name == "Penalised":
        # The stake was already counted as put in, so it comes out before it is lost.
        yield fields["holder"], "stake drawn on", fields["amount_wei"]
    if after is not None:
        for deposit in after.deposits[len(before.deposits) if before else 0 :]:
            yield deposit.payer, deposit.kind, -deposit.amount_wei
        for payment in after.payments[len(before.payments) if before else 0 :]:
            yield payment.payee, payment.purpose.name.lower().replace("_", " "), payment.amount_wei
