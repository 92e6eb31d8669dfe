"""The command `devnet`: a private network, with its own chain and nodes, on this machine."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from node.cli.job_steps import model_argument
from node.cli.options import DEFAULT_MODEL, PATH, json_option, to_wei
from node.cli.output import say, show, show_json
from protocol.errors import UserError

if TYPE_CHECKING:
    from bootstrap.devnet import ChainOptions, Devnet

_REAL_CHAIN_CONFIRMATIONS = 3

nodes_option = click.option(
    "--nodes",
    type=click.IntRange(3, 64),
    default=9,
    help="How many nodes to start. With fewer than five, no task has three verifiers.",
)
rpc_option = click.option(
    "--rpc",
    metavar="URL",
    help="The JSON-RPC address of an Ethereum-compatible chain, in place of the built-in one.",
)
funder_key_option = click.option(
    "--funder-key-file",
    type=PATH,
    help="For another chain: a file with the private key, in hex, of the account that pays. "
    "Not needed if the chain has an unlocked account.",
)


@click.command()
@click.option(
    "--dir",
    "folder",
    type=PATH,
    required=True,
    help="The folder for the chain and the nodes' homes.",
)
@nodes_option
@click.option(
    "--trainers",
    type=click.IntRange(1, 32),
    default=1,
    help="How many trainers to start. Each after the first is one more node.",
)
@click.option(
    "--model",
    "models",
    multiple=True,
    default=[DEFAULT_MODEL],
    help="A model that the trainers and verifiers serve from the start; repeatable.",
)
@click.option("--host", metavar="IP", help="This machine's address, for others to join at.")
@click.option(
    "--port",
    type=click.IntRange(1, 65_400),
    help="The chain's port. The nodes take the ports after it. [default: 4000 with --host]",
)
@click.option(
    "--faucet/--no-faucet",
    default=None,
    help="Give free coins to anyone who reaches the built-in chain. [default: only if no other "
    "machine can reach it]",
)
@rpc_option
@click.option(
    "--confirmations",
    type=click.IntRange(0, 64),
    help="How many blocks must follow a transaction before nodes rely on it. [default: 0; 3 with "
    "--funder-key-file]",
)
@funder_key_option
@click.option(
    "--funds",
    callback=to_wei,
    default="25",
    metavar="COINS",
    help="The coins that each node is given, where the chain gives none for free.",
)
@click.option(
    "--preset",
    type=click.Choice(["devnet", "production"]),
    default="devnet",
    help="Which set of deposits, prices and deadlines to use.",
)
@click.option(
    "--market-version",
    type=click.IntRange(1, 2),
    help="The version of a new devnet's contracts. Only nodes of the first release need 1. "
    "[default: 2]",
)
@json_option
def devnet(
    folder: Path,
    nodes: int,
    trainers: int,
    models: tuple[str, ...],
    host: str | None,
    port: int | None,
    faucet: bool | None,
    rpc: str | None,
    confirmations: int | None,
    funder_key_file: Path | None,
    funds: int,
    preset: str,
    market_version: int | None,
    as_json: bool,
) -> None:
    """Run a private test network until Ctrl-C.

    It has its own chain, with coins that cost nothing. With --host, other machines can join. A
    --dir that was used before carries on where it stopped.
    """
    from bootstrap.devnet import ChainOptions
    from bootstrap.listen_config import listen_config_from_flags
    from node.runtime.devnet_plan import REQUESTER

    if funder_key_file is not None and rpc is None:
        raise UserError("--funder-key-file goes with --rpc. The built-in chain has its own coins.")
    if faucet is not None and rpc is not None:
        raise UserError("--faucet and --no-faucet are for the built-in chain, and not for --rpc.")
    key = read_funder_key(funder_key_file) if funder_key_file else None
    if key and confirmations is None and not (folder / "network.toml").exists():
        confirmations = _REAL_CHAIN_CONFIRMATIONS
    listen = listen_config_from_flags(host, port)
    choice = ChainOptions(
        rpc, key, funds, listen=listen, faucet=faucet, confirmations=confirmations
    )
    with (
        suppress(KeyboardInterrupt),
        running_devnet(folder, nodes, models, choice, preset, trainers, market_version) as running,
    ):
        network, home = running.network, (folder / REQUESTER).absolute()
        if as_json:
            where = {"network_file": str(running.network_path), "requester_home": str(home)}
            show_json({"bootstrap": network.bootstrap[0], "rpc": network.rpc, **where})
        else:
            _show_next_steps(running, home, models[0])
        running.supervise(say)


def _show_next_steps(running: "Devnet", home: Path, model_name: str) -> None:
    from bootstrap.listen_config import listen_config_of

    network, listen = running.network, listen_config_of(running.network.bootstrap[0])
    model = shlex.join(["--model", model_argument(model_name)])
    at_home = shlex.join(["--home", str(home)])
    joining = f"--bootstrap {network.bootstrap[0]}"
    if not listen.is_local:
        joining += (
            " --listen " + ("/ip6/::" if ":" in listen.host else "/ip4/0.0.0.0") + "/tcp/4100"
        )
    show(f"The devnet is running, and {running.network_path} describes it.", bold=True)
    show(f"\nAdd a trainer, {'in another terminal' if listen.is_local else 'on another machine'}:")
    show(f"  peertune node --home my-trainer --trainer {model} {joining}")
    if not network.faucet:
        show("\nThe trainer prints its address, and waits until you send it coins:")
        show(f"  peertune wallet send ADDRESS COINS {at_home}")
    show("\nSubmit a job:")
    show(f"  peertune submit FILE {at_home} {model} --out adapter")
    show("\nCtrl-C stops it.")


@contextmanager
def running_devnet(
    folder: Path,
    nodes: int,
    models: Sequence[str],
    choice: "ChainOptions",
    preset: str = "devnet",
    trainers: int = 1,
    market_version: int | None = None,
) -> Iterator["Devnet"]:
    from bootstrap.devnet import fitted_rules, run_devnet
    from bootstrap.network_file import read_network_file
    from node.models.resolve import resolve_model
    from node.runtime.devnet_plan import plan_nodes, verifiers_among
    from node.runtime.upgrade import NETWORK_FILE, require_no_pending_upgrade
    from protocol import rules
    from protocol.v1.risks import VERSION_1_WARNING
    from protocol.v2 import rules as rules_v2
    from protocol.versions import AnyRules

    require_no_pending_upgrade(folder)
    version = market_version or 2
    if (folder / NETWORK_FILE).exists():
        version = read_network_file(folder / NETWORK_FILE).version
    if market_version not in (None, version):
        raise UserError(
            f"The network in {folder} is on version {version}. Leave --market-version out to "
            "resume it. `peertune upgrade` takes it from 1 to 2."
        )
    if version == 1:
        say(VERSION_1_WARNING)

    for model in models:
        say(f"Getting {model}.")
        resolve_model(model)
    presets: dict[tuple[str, int], tuple[AnyRules, rules.Tariff]] = {
        ("devnet", 1): (rules.DEVNET_RULES, rules.DEVNET_TARIFF),
        ("devnet", 2): (rules_v2.DEVNET_RULES, rules.DEVNET_TARIFF),
        ("production", 1): (rules.PRODUCTION_RULES, rules.PRODUCTION_TARIFF),
        ("production", 2): (rules_v2.PRODUCTION_RULES, rules_v2.PRODUCTION_TARIFF),
    }
    preset_rules, tariff = presets[preset, version]
    folder = folder.absolute()
    members = plan_nodes(folder, nodes, [model_argument(model) for model in models], trainers)
    fitted = fitted_rules(preset_rules, verifiers_among(nodes))
    with run_devnet(folder, members, fitted, tariff, choice, say) as running:
        try:
            yield running
        finally:
            say("Stopping the devnet.")


def read_funder_key(path: Path) -> bytes:
    try:
        key = bytes.fromhex(path.read_text().strip().removeprefix("0x"))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError:
        key = b""
    if len(key) != 32:
        raise UserError(f"{path} should hold a private key as 64 hex digits.")
    return key
