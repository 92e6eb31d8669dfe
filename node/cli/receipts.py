"""The commands `verify` and `ledger`. They read receipts and the chain, and need no node."""

import csv
from pathlib import Path

import click

from node.cli.options import PATH, checked_device, home_option, json_option
from node.cli.output import Json, say, show, show_json, show_table, show_wrapped
from node.cli.replay import REPLAY_DIFFERS, run_replay, show_replay
from node.cli.report import show_outcome
from node.cli.wording import counted, describe_movement
from protocol.errors import UserError
from protocol.money import format_coins, short_address


@click.command()
@click.argument("folder", metavar="DIR", type=PATH)
@click.option(
    "--rpc",
    metavar="URL",
    help="The JSON-RPC address of the chain to compare with. [default: the home's]",
)
@click.option("--offline", is_flag=True, help="Do not contact any chain.")
@click.option(
    "--replay",
    "data",
    metavar="DATA",
    help="Train an exact job again here from its data, and compare every step.",
)
@click.option("--split", help="With --replay: the split of a Hub dataset. [default: train]")
@click.option("--subset", help="With --replay: the subset of a Hub dataset that has several.")
@click.option(
    "--model",
    metavar="FOLDER",
    help="With --replay: where the base model is. [default: the adapter's own base]",
)
@click.option(
    "--device",
    callback=checked_device,
    help="With --replay: auto, cpu, cuda or cuda:N. [default: auto]",
)
@home_option
@json_option
def verify(
    folder: Path,
    rpc: str | None,
    offline: bool,
    data: str | None,
    home: Path,
    as_json: bool,
    **replay_options: str | None,
) -> int:
    """Check a result folder against its receipt.

    Shows what the verifiers checked and who was paid. Exits with 0 only if the adapter was
    accepted and is unchanged, and with 3 if --replay finds a difference.
    """
    from node.results.verify import verify_folder
    from node.store.home import Home
    from protocol.receipt import ReceiptError

    for name, value in replay_options.items():
        if value is not None and data is None:
            raise click.UsageError(f"--{name} goes with --replay.")
    try:
        result = verify_folder(folder, Home(home), rpc, offline=offline)
        if data is not None:
            if not result["replayable"]:
                raise UserError(f"{folder} cannot be replayed: {result['why_not_replayable']}.")
            result["replay"] = run_replay(folder, data, **replay_options)
    except ReceiptError as error:
        raise ReceiptError(f"{folder} does not verify: {error}.") from error
    if as_json:
        show_json(result)
    else:
        _explain(result)
        show_replay(result, folder)
    if "replay" in result and not result["replay"]["same"]:
        return REPLAY_DIFFERS
    return 0 if result["verdict"] == "accepted" else 1


def _explain(result: Json) -> None:
    cast, signed = result["votes_cast"], result["votes_signed"]
    show("The receipt is valid.", bold=True, colour="green")
    facts = [f"{name} is unchanged." for name in result["files"]]
    facts.append(
        f"The job's requester signed the receipt, and verifiers signed {signed} of their {cast} "
        "votes."
    )
    if merges := result["merges_repeated"]:
        facts.append(
            "Merging the trainers' adapters again gave exactly the same weights "
            f"({counted(merges, 'merge')})."
        )
    if result["checked_on_chain"]:
        facts.append(
            "The chain, the network's shared record, has the same votes and payments (contract "
            f"{result['market']} on chain {result['chain_id']})."
        )
    else:
        facts.append(
            f"Checked offline only, as {result['why_offline']}. Only the chain, the network's "
            "shared record, can show that these verifiers were really picked at random and paid."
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
    _show_points("The chance of catching a trainer who faked", list(chances))
    _show_points("What this audit cannot see", result["not_seen"])


def _show_points(title: str | None, points: list[str]) -> None:
    if title is not None:
        show(f"\n{title}")
    for point in points:
        show_wrapped(point, "  - ", "    ")


@click.command()
@click.option(
    "--all",
    "everyone",
    is_flag=True,
    help="List the whole network's payments, not just this node's.",
)
@click.option(
    "--join",
    type=PATH,
    metavar="NETWORK_FILE",
    help="Read the network that this file describes. Needs no home.",
)
@click.option(
    "--csv", "csv_file", type=PATH, metavar="FILE", help="Also write the payments to this CSV file."
)
@home_option
@json_option
def ledger(
    everyone: bool, join: Path | None, csv_file: Path | None, home: Path, as_json: bool
) -> None:
    """List every payment, as the chain records it.

    It is rebuilt from the chain's events alone, so the node need not be running.
    """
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
    verdicts = {task["task"]: task["verdict"] or "not settled yet" for task in history["tasks"]}
    rows = (
        [
            move["block"],
            move["task"] and move["task"][2:10],
            verdicts.get(move["task"]),
            short_address(move["account"]),
            format_coins(move["amount_wei"], 8),
            describe_movement(move["kind"], move["amount_wei"]),
        ]
        for move in history["movements"]
    )
    show_table(["chain block", "task", "verdict", "account", "coins", "for"], rows)
    return show(
        "\nThe account paid a negative amount, and received a positive one. The chain's "
        "transaction\nfees (gas) are not listed."
    )
