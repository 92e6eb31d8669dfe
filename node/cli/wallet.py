"""peertune wallet."""

import sys
from pathlib import Path

import click

from node.cli.job_steps import client_for, model_argument
from node.cli.options import home_option, json_option
from node.cli.output import Json, say, show, show_json, show_table
from protocol.errors import UserError
from protocol.money import format_coins, parse_coins

_RECENT_TASKS = 20
_TOTALS = {
    "balance": "Balance",
    "withdrawable": "Withdrawable",
    "staked": "Staked",
    "in_open_tasks": "In open tasks",
    "earned": "Earned",
    "spent": "Spent",
    "entry_fee": "Entry fee",
}
model_option = click.option("--model", help="The verifier's seat for this Hub name or folder.")
trainer_option = click.option("--trainer", is_flag=True, help="The trainer's seat.")


@click.group(invoke_without_command=True)
@click.option("--all", "every_task", is_flag=True, help=f"Not just the last {_RECENT_TASKS} tasks.")
@home_option
@json_option
@click.pass_context
def wallet(context: click.Context, every_task: bool, home: Path, as_json: bool) -> None:
    """Show this node's balance, stakes and earnings, or move its money."""
    if context.invoked_subcommand is not None:
        context.default_map = {name: {"as_json": as_json} for name in wallet.commands}
        return
    summary = _ask(home)
    _show(summary, as_json)
    if summary["tasks"] and not as_json:
        tasks = summary["tasks"] if every_task else summary["tasks"][-_RECENT_TASKS:]
        show("\nTasks, not counting gas")
        show_table(["task", "role", "outcome", "net", "from"], map(_task_row, tasks))


@wallet.command()
@home_option
@json_option
def address(home: Path, as_json: bool) -> None:
    """Print the address that funds this node. A new home is given one."""
    from node.store.home import Home

    found = Home(home).key().address
    show_json({"address": found}) if as_json else show(found)


@wallet.command()
@click.argument("to", metavar="ADDRESS")
@click.argument("coins", metavar="COINS|all")
@click.option("-y", "--yes", is_flag=True, help="Send without asking.")
@home_option
@json_option
def send(to: str, coins: str, yes: bool, home: Path, as_json: bool) -> None:
    """Send coins to an address. This cannot be undone."""
    from node.peer.lookup import parse_address

    request: Json = {"to": parse_address(to), "everything": coins == "all"}
    request["amount_wei"] = None if coins == "all" else parse_coins(coins)
    what = f"{coins} from the node in {home} to {request['to']}"
    if not yes and not sys.stdin.isatty():
        raise UserError("There is no terminal to confirm this at. Pass -y.")
    if not yes and not click.confirm(f"Send {what}?", err=True):
        raise UserError("Nothing was sent.")
    sent = _ask(home, "send", request)
    text = f"Sent {sent['amount']} to {sent['to']}, in transaction {sent['transaction']}."
    show_json(sent) if as_json else show(text)


@wallet.command()
@model_option
@trainer_option
@home_option
@json_option
def stake(model: str | None, trainer: bool, home: Path, as_json: bool) -> None:
    """Take a seat for the running node, or take back one that a penalty cost it."""
    _show(_ask(home, "stake", _seat(model, trainer)), as_json)


@wallet.command()
@model_option
@trainer_option
@home_option
@json_option
def unstake(model: str | None, trainer: bool, home: Path, as_json: bool) -> None:
    """Give up a seat, or all of them. A stake comes back once it has unbonded."""
    summary = _ask(home, "unstake", _seat(model, trainer))
    if any(not each["seated"] for each in summary["stakes"]):
        say("A running node takes back what has unbonded. Otherwise `wallet withdraw` does.")
    _show(summary, as_json)


@wallet.command()
@home_option
@json_option
def withdraw(home: Path, as_json: bool) -> None:
    """Collect pay, refunds and unbonded stakes. A running node does this by itself."""
    _show(_ask(home, "withdraw", {}), as_json)


def _seat(model: str | None, trainer: bool) -> Json:
    return {"model": model and model_argument(model), "trainer": trainer}


def _ask(home: Path, action: str | None = None, request: Json | None = None) -> Json:
    """Through the node if it is running, and otherwise directly."""
    from node.client.http import NodeNotRunningError

    try:
        client = client_for(home)
        summary: Json = client.get("/wallet")
    except NodeNotRunningError:
        return _ask_stopped(home, action, request)
    try:
        return summary if action is None else client.post(f"/wallet/{action}", request)
    except NodeNotRunningError:
        raise UserError(
            f"The node stopped meanwhile, and the {action} may have gone through. Look at "
            "`peertune wallet` before you repeat it."
        ) from None


def _ask_stopped(home: Path, action: str | None, request: Json | None) -> Json:
    import trio

    from node.store.home import Home
    from node.wallet.account import WalletRequest, stopped_wallet

    async def run() -> Json:
        async with stopped_wallet(Home(home)) as opened:
            if action is None:
                return await opened.summary()
            return await opened.perform(action, WalletRequest(**request or {}))

    return trio.run(run)


def _show(summary: Json, as_json: bool) -> None:
    if as_json:
        return show_json(summary)
    show(f"{'Address':15}{summary['address']}")
    for key, label in _TOTALS.items():
        show(f"{label:15}{format_coins(summary[f'{key}_wei'], 6)}")
    if summary["stakes"]:
        show("\nStakes")
        show_table(["for", "amount", "state"], map(_stake_row, summary["stakes"]))
    return None


def _stake_row(stake: Json) -> list[object]:
    waiting = f"unbonding for {stake['free_in_s']:,} s more" if stake["free_in_s"] else "unbonded"
    return [stake["for"], stake["amount"], "seated" if stake["seated"] else waiting]


def _task_row(task: Json) -> list[object]:
    items = (
        f"{item['kind'].replace('_', ' ')} {format_coins(item['amount_wei'], 6)}"
        for item in task["items"]
    )
    net = format_coins(task["net_wei"], 6)
    return [task["task"][2:10], task["role"], task["outcome"] or "open", net, ", ".join(items)]
