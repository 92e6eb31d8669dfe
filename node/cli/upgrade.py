"""The command `upgrade`: take a devnet, or one home, to version 2 of the market."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from node.cli.devnet import funder_key_option, read_funder_key
from node.cli.job_steps import model_argument
from node.cli.options import PATH, home_option, json_option
from node.cli.output import duration, say, show, show_json
from node.cli.wording import coins, counted
from protocol.errors import UserError

if TYPE_CHECKING:
    from bootstrap.network_file import NetworkFile
    from node.runtime.upgrade import UpgradePlan
    from node.store.home import Home


@click.command()
@click.option("--dir", "folder", type=PATH, help="A stopped devnet, to upgrade with all its homes.")
@click.option(
    "--model",
    "models",
    multiple=True,
    help="With --dir: a model folder that another node's open task needs; repeatable.",
)
@funder_key_option
@click.option(
    "--join", "network_file", type=PATH, help="The upgraded network's file, for one home."
)
@click.option("--bootstrap", metavar="MULTIADDR", help="Or a peer of that network, to ask for it.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask before upgrading.")
@home_option
@json_option
def upgrade(
    folder: Path | None,
    models: tuple[str, ...],
    funder_key_file: Path | None,
    network_file: Path | None,
    bootstrap: str | None,
    yes: bool,
    home: Path,
    as_json: bool,
) -> None:
    """Take a devnet, or one home, to version 2 of the market.

    Keys, jobs, results, balances, stakes and reputation are all kept. If it is stopped half way,
    run it again.
    """
    if [folder, network_file, bootstrap].count(None) != 2:
        raise UserError(
            "Give --dir to upgrade a devnet and its homes. For one home of a network that has been "
            "upgraded, give its --join NETWORK_FILE or a --bootstrap peer."
        )
    if folder is not None:
        key = read_funder_key(funder_key_file) if funder_key_file else None
        network, homes = _upgrade_devnet(folder.absolute(), models, key, yes=yes)
    else:
        network, homes = _upgrade_home(home, network_file, bootstrap, yes=yes)
    if as_json:
        upgraded = [str(each.path) for each in homes]
        show_json({"market_version": network.version, "market": network.market, "homes": upgraded})
    elif not homes:
        show("It is on version 2 already.")
    elif folder is not None:
        show(f"Upgraded. Start it as before, with `peertune devnet --dir {folder}`.")
        show("Each home elsewhere then follows with `peertune upgrade --bootstrap MULTIADDR`.")
    else:
        show("Upgraded. Start the node as before.")


def _upgrade_devnet(
    folder: Path, models: tuple[str, ...], key: bytes | None, *, yes: bool
) -> tuple["NetworkFile", list["Home"]]:
    from node.runtime.upgrade import DevnetUpgrade

    upgrading = DevnetUpgrade(folder, key, say)
    if upgrading.network.version == 2:
        return upgrading.network, []
    plan = upgrading.plan()
    steps = ["Deploy version 2 of the contracts beside the old ones, on the same chain."]
    if plan.open_tasks or plan.live_jobs:
        work = f"{counted(plan.open_tasks, 'open task')} and {counted(len(plan.live_jobs), 'job')}"
        steps.insert(0, f"Run the devnet on version 1, until its {work} have ended.")
    _confirm(plan, steps, yes=yes)
    return upgrading.run(plan, list(map(model_argument, models))), plan.homes


def _upgrade_home(
    path: Path, network_file: Path | None, bootstrap: str | None, *, yes: bool
) -> tuple["NetworkFile", list["Home"]]:
    import trio

    from bootstrap.network_file import read_network_file
    from node.runtime.joining import offered_network
    from node.runtime.upgrade import plan_home, switch_home
    from node.store.home import Home

    home = Home(path)
    if not home.network_file.exists():
        raise UserError(f"{home.path} has not joined a network, so it has nothing to upgrade.")
    if (current := read_network_file(home.network_file)).version == 2:
        return current, []
    successor = (
        read_network_file(network_file)
        if network_file
        else trio.run(offered_network, str(bootstrap))
    )
    trust = f"Trust the contracts at {successor.market}. Check that address with the operator."
    _confirm(plan_home(home, successor), [trust], yes=yes)
    with home.locked():
        switch_home(home, successor)
    return successor, [home]


def _confirm(plan: "UpgradePlan", first_steps: list[str], *, yes: bool) -> None:
    rules = plan.rules
    steps = [
        *first_steps,
        f"Point {counted(len(plan.homes), 'home')} at them. Keys, balances, jobs, results and "
        "reputation stay as they are, and no trainer pays the entry fee again.",
        f"When a node starts, it stakes {coins(rules.stake_wei)} for each seat anew, which can be "
        f"drawn {duration(rules.wait_s)} later. It takes its old stakes back by itself once they "
        f"have unbonded, within {duration(rules.unbond_s)}: {coins(plan.staked_wei)} in all.",
    ]
    say("This will:")
    for number, step in enumerate(steps, 1):
        say(f"  {number}. {step}")
    say("Nodes of the first release cannot join version 2. There is no way back.")
    if not yes and not sys.stdin.isatty():
        raise UserError("Pass --yes to go ahead. Nothing was changed.")
    if not yes and not click.confirm("Go ahead?", err=True):
        raise UserError("Nothing was changed.")
