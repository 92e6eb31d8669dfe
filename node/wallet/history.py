"""A network's tasks and movements of money, read afresh from the chain's events."""

from collections.abc import Iterator
from pathlib import Path

from bootstrap.network_file import read_network_file
from contracts.binding import decode_event
from node.chain.follower import empty_state, reader_for
from node.chain.state import BurnedStake
from node.common.summaries import Json, amount, summarise_task
from node.store.home import Home
from node.wallet.penalties import penalty_kind
from protocol.errors import UserError
from protocol.jsonform import to_json
from protocol.ledger import Event
from protocol.v2.votes import SeatFault
from protocol.versions import AnyTask

MOVEMENT_FIELDS = ("block", "transaction", "task", "account", "kind", "amount", "amount_wei")


def read_history(home: Home, network_file: Path | None, *, everyone: bool) -> Json:
    """Read one account's tasks and movements of money, or everyone's.

    An amount is negative when the account put it in. Gas is not in the events, so not here.
    """
    if network_file is None and not home.network_file.exists():
        raise UserError(f"{home.path} has not joined a network. Pass --home or --join.")
    network = read_network_file(network_file or home.network_file)
    address = None if everyone or network_file else home.key().address
    reader, state = reader_for(network), empty_state(network)
    movements = []
    for log in reader.logs(network.first_block, reader.head().block):
        event = decode_event(log)
        task_id = event.fields.get("task")
        known = state.of_version(log.version).tasks
        before = known.get(task_id or b"")
        state.apply_log(log)
        movements += [
            {"block": event.block, "transaction": to_json(event.transaction)}
            | {"task": to_json(task_id), "account": account, "kind": kind}
            | amount("amount", amount_wei)
            for account, kind, amount_wei in _movements(event, before, known.get(task_id or b""))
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
    event: Event, before: AnyTask | None, after: AnyTask | None
) -> Iterator[tuple[str, str, int]]:
    fields = event.fields
    if event.name == "Joined":
        yield fields["holder"], "stake", -fields["paid_wei"]
    elif event.name == "Entered":
        yield fields["account"], "entry fee", -fields["fee_wei"]
    elif event.name == "Unstaked":
        yield fields["holder"], "stake returned", fields["amount_wei"]
    elif event.name == "Penalised" and "burned_wei" in fields:
        kind = penalty_kind(
            BurnedStake(fields["pool"], fields["cause"], SeatFault(fields["judgement"]), 0)
        )
        yield fields["holder"], "stake drawn on", fields["burned_wei"]
        yield fields["holder"], kind, -fields["burned_wei"]
    elif event.name in ("Penalised", "StakeSpent"):
        # The stake was already counted as put in, so it comes out before it is lost.
        yield fields["holder"], "stake drawn on", fields["amount_wei"]
    if after is not None:
        for deposit in after.deposits[len(before.deposits) if before else 0 :]:
            yield deposit.payer, deposit.kind, -deposit.amount_wei
        for payment in after.payments[len(before.payments) if before else 0 :]:
            yield payment.payee, payment.purpose.name.lower().replace("_", " "), payment.amount_wei
