"""Commands that read the record, and need no running node: verify and ledger."""

import csv
import textwrap
from pathlib import Path

import click

from node.cli.options import PATH, home_option, json_option
from node.cli.output import Json, say, show, show_json, show_table
from node.cli.report import show_outcome
from protocol.errors import UserError
from protocol.money import format_coins, short_address


@click.command()
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("--rpc", metavar="URL", help="The chain to compare with. [default: the home's]")
@click.option("--offline", is_flag=True, help="Do not contact any chain.")
@home_option
@json_option
def verify(folder: Path, rpc: str | None, offline: bool, home: Path, as_json: bool) -> int:
    """Check an adapter against its receipt. Exits with 0 only for an accepted, unchanged one."""
    from node.results.verify import verify_folder
    from node.store.home import Home
    from protocol.receipt import ReceiptError

    try:
        result = verify_folder(folder, Home(home), rpc, offline=offline)
    except ReceiptError as error:
        raise ReceiptError(f"{folder} does not verify: {error}.") from error
    show_json(result) if as_json else _explain(result)
    return 0 if result["verdict"] == "accepted" else 1


def _explain(result: Json) -> None:
    cast, signed = result["votes_cast"], result["votes_signed"]
    show("The receipt holds.", bold=True, colour="green")
    facts = [f"{name} is unchanged." for name in result["files"]]
    facts.append(f"The requester signed the receipt, and {signed} of {cast} votes are signed.")
    if merges := result["merges_repeated"]:
        facts.append(f"{merges} merge(s) were repeated here, and gave the same bits.")
    if result["checked_on_chain"]:
        facts.append(
            f"Checked against the chain too: the contract {result['market']} on chain "
            f"{result['chain_id']} records these votes and payments."
        )
    else:
        facts.append(
            f"Checked offline only, as {result['why_offline']}. Only the chain can show that these "
            "verifiers were really drawn and paid."
        )
    _show_points(None, facts)
    show_outcome(result)
    if "checked" not in result:
        return
    _show_points("What the verifiers checked", result["checked"])
    chances = (
        f"{share} of the steps: {int(chance * 1000) / 10:g}%"
        for share, chance in result["catch_chance"].items()
    )
    _show_points("The chance of catching a trainer who forged", list(chances))
    _show_points("What this audit cannot see", result["not_seen"])


def _show_points(title: str | None, points: list[str]) -> None:
    if title is not None:
        show(f"\n{title}")
    for point in points:
        show(textwrap.fill(point, 100, initial_indent="  - ", subsequent_indent="    "))


@click.command()
@click.option("--all", "everyone", is_flag=True, help="The whole network's, not just this node's.")
@click.option("--join", type=PATH, metavar="NETWORK_FILE", help="Read this network; needs no home.")
@click.option("--csv", "csv_file", type=PATH, metavar="FILE", help="Export each movement of money.")
@home_option
@json_option
def ledger(
    everyone: bool, join: Path | None, csv_file: Path | None, home: Path, as_json: bool
) -> None:
    """List tasks and payments, rebuilt from the chain's events alone."""
    from node.store.home import Home
    from node.wallet.history import MOVEMENT_FIELDS, read_history

    history = read_history(Home(home), join, everyone=everyone)
    if csv_file is not None:
        try:
            with csv_file.open("w", newline="") as file:
                writer = csv.DictWriter(file, MOVEMENT_FIELDS)
                writer.writeheader()
                writer.writerows(history["movements"])
        except OSError as error:
            raise UserError(f"Cannot write {csv_file}: {error.strerror}.") from error
        say(f"Wrote {len(history['movements']):,} rows to {csv_file}.")
    if as_json:
        return show_json(history)
    verdicts = {task["task"]: task["verdict"] or "open" for task in history["tasks"]}
    rows = (
        [
            move["block"],
            move["task"] and move["task"][2:10],
            verdicts.get(move["task"]),
            short_address(move["account"]),
            move["kind"],
            format_coins(move["amount_wei"], 8),
        ]
        for move in history["movements"]
    )
    return show_table(["block", "task", "verdict", "account", "kind", "amount"], rows)
