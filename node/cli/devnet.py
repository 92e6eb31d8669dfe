"""peertune devnet."""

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
    "--nodes", type=click.IntRange(3, 64), default=9, help="Nine are the fewest for a whole appeal."
)
rpc_option = click.option(
    "--rpc", metavar="URL", help="An EVM chain, in place of the embedded one."
)


@click.command()
@click.option("--dir", "folder", type=PATH, required=True, help="Where the chain and homes live.")
@nodes_option
@click.option(
    "--trainers",
    type=click.IntRange(1, 32),
    default=1,
    help="Those after the first are more nodes.",
)
@click.option(
    "--model",
    "models",
    multiple=True,
    default=[DEFAULT_MODEL],
    help="Its pool is ready from the start; repeatable.",
)
@click.option("--host", metavar="IP", help="This machine's address, for others to join at.")
@click.option(
    "--port",
    type=click.IntRange(1, 65_400),
    help="The chain's, with each node on one after it. [default: 4000 with --host]",
)
@click.option(
    "--faucet/--no-faucet",
    default=None,
    help="Anyone who reaches the embedded chain can take coins. [default: on loopback only]",
)
@rpc_option
@click.option(
    "--confirmations",
    type=click.IntRange(0, 64),
    help="Blocks that must follow one before nodes act on it. [default: 0; 3 with a funder's key]",
)
@click.option(
    "--funder-key-file",
    type=PATH,
    help="A funded private key in hex, if the chain has no unlocked account.",
)
@click.option(
    "--funds",
    callback=to_wei,
    default="25",
    metavar="COINS",
    help="What each node is given, where there is no faucet.",
)
@click.option(
    "--preset",
    type=click.Choice(["devnet", "production"]),
    default="devnet",
    help="Stakes, prices and deadlines.",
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
    as_json: bool,
) -> None:
    """Run a network until Ctrl-C. Other machines can join with --host. A used --dir resumes."""
    from bootstrap.devnet import ChainOptions
    from bootstrap.listen_config import listen_config_from_flags
    from node.runtime.devnet_plan import REQUESTER

    if funder_key_file is not None and rpc is None:
        raise UserError("--funder-key-file goes with --rpc. The embedded chain has its own coins.")
    if faucet is not None and rpc is not None:
        raise UserError("--faucet and --no-faucet are for the embedded chain, and not for --rpc.")
    key = _read_key(funder_key_file) if funder_key_file else None
    if key and confirmations is None and not (folder / "network.toml").exists():
        confirmations = _REAL_CHAIN_CONFIRMATIONS
    listen = listen_config_from_flags(host, port)
    choice = ChainOptions(
        rpc, key, funds, listen=listen, faucet=faucet, confirmations=confirmations
    )
    with (
        suppress(KeyboardInterrupt),
        launched(folder, nodes, models, choice, preset, trainers) as running,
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
        show("\nIt shows its address, and waits for funds:")
        show(f"  peertune wallet send ADDRESS COINS {at_home}")
    show("\nSubmit a job:")
    show(f"  peertune submit FILE {at_home} {model} --out adapter")
    show("\nCtrl-C stops it.")


@contextmanager
def launched(
    folder: Path,
    nodes: int,
    models: Sequence[str],
    choice: "ChainOptions",
    preset: str = "devnet",
    trainers: int = 1,
) -> Iterator["Devnet"]:
    from bootstrap.devnet import fitted_rules, run_devnet
    from node.models.resolve import resolve_model
    from node.runtime.devnet_plan import plan_members, verifiers_among
    from protocol import rules

    for model in models:
        say(f"Getting {model}.")
        resolve_model(model)
    preset_rules, tariff = {
        "devnet": (rules.DEVNET_RULES, rules.DEVNET_TARIFF),
        "production": (rules.PRODUCTION_RULES, rules.PRODUCTION_TARIFF),
    }[preset]
    folder = folder.absolute()
    members = plan_members(folder, nodes, [model_argument(model) for model in models], trainers)
    fitted = fitted_rules(preset_rules, verifiers_among(nodes))
    with run_devnet(folder, members, fitted, tariff, choice, say) as running:
        try:
            yield running
        finally:
            say("Stopping the devnet.")


def _read_key(path: Path) -> bytes:
    try:
        key = bytes.fromhex(path.read_text().strip().removeprefix("0x"))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError:
        key = b""
    if len(key) != 32:
        raise UserError(f"{path} should hold a private key as 64 hex digits.")
    return key
