"""The command `wallet`, and its subcommands that move the node's money."""

import sys
from pathlib import Path

import click

from node.cli.job_steps import client_for, model_argument
from node.cli.options import home_option, json_option
from node.cli.output import Json, duration, say, show, show_json, show_table
from node.cli.wording import coins, describe_movement, describe_outcome
from protocol.errors import UserError
from protocol.money import format_coins, parse_coins

_RECENT_TASKS = 20
_TOTALS = {
    "balance": ("Balance", "ready to spend"),
    "withdrawable": ("Withdrawable", "owed to this node, and not collected yet"),
    "staked": ("Staked", "locked as a deposit, to serve as trainer or verifier"),
    "in_open_tasks": ("In open tasks", "budgets and bonds, held until their verdicts"),
    "earned": ("Earned", "from others' tasks"),
    "spent": ("Spent", "on this node's own jobs"),
    "entry_fee": ("Entry fee", "paid once, to become a trainer"),
}
model_option = click.option("--model", help="The stake for verifying this Hub model or folder.")
exact_option = click.option(
    "--exact/--no-exact",
    default=None,
    help="With --model: only the stake for exact tasks, or only the other. [default: both]",
)
trainer_option = click.option("--trainer", is_flag=True, help="The stake for training.")


@click.group(invoke_without_command=True)
@click.option(
    "--all", "every_task", is_flag=True, help=f"List every task, not just the last {_RECENT_TASKS}."
)
@home_option
@json_option
@click.pass_context
def wallet(context: click.Context, every_task: bool, home: Path, as_json: bool) -> None:
    """Show this node's money, or move it."""
    if context.invoked_subcommand is not None:
        context.default_map = {name: {"as_json": as_json} for name in wallet.commands}
        return
    summary = _call_wallet(home)
    _show_summary(summary, as_json)
    if summary["tasks"] and not as_json:
        tasks = summary["tasks"] if every_task else summary["tasks"][-_RECENT_TASKS:]
        show("\nTasks, not counting the chain's transaction fees (gas)")
        headings = ["task", "role", "outcome", "net coins", "coins", "paid (-) or received for"]
        show_table(headings, (row for task in tasks for row in _task_rows(task)))


@wallet.command()
@home_option
@json_option
def address(home: Path, as_json: bool) -> None:
    """Print the address at which this node receives coins.

    A new home is given one.
    """
    from node.store.home import Home

    found = Home(home).key().address
    show_json({"address": found}) if as_json else show(found)


@wallet.command()
@click.argument("to", metavar="ADDRESS")
@click.argument("amount", metavar="COINS|all")
@click.option("-y", "--yes", is_flag=True, help="Send without asking.")
@home_option
@json_option
def send(to: str, amount: str, yes: bool, home: Path, as_json: bool) -> None:
    """Send coins to an address. This cannot be undone."""
    from node.peer.lookup import parse_address

    request: Json = {"to": parse_address(to), "everything": amount == "all"}
    request["amount_wei"] = None if amount == "all" else parse_coins(amount)
    what = f"{amount} coins from the node in {home} to {request['to']}"
    if not yes and not sys.stdin.isatty():
        raise UserError("There is no terminal to confirm this at. Pass -y.")
    if not yes and not click.confirm(f"Send {what}?", err=True):
        raise UserError("Nothing was sent.")
    sent = _call_wallet(home, "send", request)
    text = f"Sent {sent['amount']} coins to {sent['to']}, in transaction {sent['transaction']}."
    show_json(sent) if as_json else show(text)


@wallet.command()
@model_option
@exact_option
@trainer_option
@home_option
@json_option
def stake(model: str | None, exact: bool | None, trainer: bool, home: Path, as_json: bool) -> None:
    """Lock a deposit, to work as trainer or verifier.

    The node must be running. This also tops up a stake after a penalty, which has stopped the
    node from being picked.
    """
    _show_summary(_call_wallet(home, "stake", _stake_request(model, exact, trainer)), as_json)


@wallet.command()
@model_option
@exact_option
@trainer_option
@home_option
@json_option
def unstake(
    model: str | None, exact: bool | None, trainer: bool, home: Path, as_json: bool
) -> None:
    """Leave a role, or all of them, and release the stake.

    The stake stays locked for a time that the network sets, and then comes back.
    """
    summary = _call_wallet(home, "unstake", _stake_request(model, exact, trainer))
    if any(not each["seated"] for each in summary["stakes"]):
        say("Once a stake unlocks, a running node collects it. Otherwise `wallet withdraw` does.")
    _show_summary(summary, as_json)


@wallet.command()
@home_option
@json_option
def withdraw(home: Path, as_json: bool) -> None:
    """Collect pay, refunds and stakes that have unlocked.

    A running node does this by itself.
    """
    _show_summary(_call_wallet(home, "withdraw", {}), as_json)


def _stake_request(model: str | None, exact: bool | None, trainer: bool) -> Json:
    request: Json = {"model": model and model_argument(model), "trainer": trainer}
    # A node that has run since before an upgrade refuses a key that it does not know.
    return request if exact is None else request | {"exact": exact}


def _call_wallet(home: Path, action: str | None = None, request: Json | None = None) -> Json:
    """Call the wallet through the node if it is running, and otherwise directly."""
    from node.client.http import NodeNotRunningError

    try:
        client = client_for(home)
        summary: Json = client.get("/wallet")
    except NodeNotRunningError:
        return _call_stopped_wallet(home, action, request)
    try:
        return summary if action is None else client.post(f"/wallet/{action}", request)
    except NodeNotRunningError:
        raise UserError(
            f"The node stopped meanwhile, and the {action} may have gone through. Look at "
            "`peertune wallet` before you repeat it."
        ) from None


def _call_stopped_wallet(home: Path, action: str | None, request: Json | None) -> Json:
    import trio

    from node.store.home import Home
    from node.wallet.account import WalletRequest, stopped_wallet

    async def run() -> Json:
        async with stopped_wallet(Home(home)) as opened:
            if action is None:
                return await opened.summary()
            return await opened.perform(action, WalletRequest(**request or {}))

    return trio.run(run)


def _show_summary(summary: Json, as_json: bool) -> None:
    if as_json:
        return show_json(summary)
    show(f"{'Address':15}{summary['address']}")
    amounts = {key: coins(summary[f"{key}_wei"]) for key in _TOTALS}
    width = max(map(len, amounts.values()))
    for key, (label, meaning) in _TOTALS.items():
        show(f"{label:15}{amounts[key]:{width}}  {meaning}")
    if summary["stakes"]:
        show("\nStakes")
        show_table(["for", "coins", "state"], map(_stake_row, summary["stakes"]))
    return None


def _stake_row(stake: Json) -> list[object]:
    if stake["seated"]:
        state = "active"
    elif stake["free_in_s"]:
        state = f"not active; unlocks in {duration(stake['free_in_s'])}"
    else:
        state = "unlocked, and ready to withdraw"
    return [stake["for"], stake["amount"], state]


def _task_rows(task: Json) -> list[list[object]]:
    """Give a row for each payment, with the task named on the first."""
    outcome, net = describe_outcome(task["outcome"]), format_coins(task["net_wei"], 6)
    payments = [
        [format_coins(x["amount_wei"], 6), describe_movement(x["kind"], x["amount_wei"])]
        for x in task["items"]
    ]
    first, *others = payments or [["-", "-"]]
    return [
        [task["task"][2:10], task["role"], outcome, net, *first],
        *(["", "", "", "", *payment] for payment in others),
    ]
