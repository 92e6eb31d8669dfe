"""peertune devnet."""

import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from node.cli.options import DEFAULT_MODEL, PATH, json_option, to_wei
from node.cli.output import say, show, show_json
from node.cli.watching import model_argument
from protocol.errors import LocalError, UserError

if TYPE_CHECKING:
    from bootstrap.devnet import ChainChoice, Devnet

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
    "--model",
    "models",
    multiple=True,
    default=[DEFAULT_MODEL],
    help="Its pool is ready from the start; repeatable.",
)
@rpc_option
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
    help="What the funder gives each node.",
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
    models: tuple[str, ...],
    rpc: str | None,
    funder_key_file: Path | None,
    funds: int,
    preset: str,
    as_json: bool,
) -> None:
    """Run a whole network on this machine until Ctrl-C. A used --dir resumes."""
    from bootstrap.devnet import ChainChoice
    from node.devnet_plan import REQUESTER

    if funder_key_file is not None and rpc is None:
        raise UserError("--funder-key-file goes with --rpc. The embedded chain has a faucet.")
    choice = ChainChoice(rpc, _read_key(funder_key_file) if funder_key_file else None, funds)
    with suppress(KeyboardInterrupt), launched(folder, nodes, models, choice, preset) as running:
        network, home = running.network, (folder / REQUESTER).absolute()
        if as_json:
            where = {"network_file": str(running.network_path), "requester_home": str(home)}
            show_json({"bootstrap": network.bootstrap[0], "rpc": network.rpc, **where})
        else:
            show(f"The devnet is running, and {running.network_path} describes it.", bold=True)
            model = shlex.join(["--model", model_argument(models[0])])
            show("\nAdd a trainer, in another terminal:")
            joining = f"--bootstrap {network.bootstrap[0]}"
            show(f"  peertune node --home my-trainer --trainer {model} {joining}")
            show("\nSubmit a job:")
            show(f"  peertune submit FILE --home {shlex.quote(str(home))} {model} --out adapter")
            show("\nCtrl-C stops it.")
        _mind(running)


@contextmanager
def launched(
    folder: Path, nodes: int, models: Sequence[str], choice: "ChainChoice", preset: str = "devnet"
) -> Iterator["Devnet"]:
    from bootstrap.devnet import fitted_rules, run_devnet
    from node.devnet_plan import plan_members, verifiers_among
    from node.models import resolve_model
    from protocol import rules

    for model in models:
        say(f"Getting {model}.")
        resolve_model(model)
    preset_rules, tariff = {
        "devnet": (rules.DEVNET_RULES, rules.DEVNET_TARIFF),
        "production": (rules.PRODUCTION_RULES, rules.PRODUCTION_TARIFF),
    }[preset]
    folder = folder.absolute()
    members = plan_members(folder, nodes, [model_argument(model) for model in models])
    fitted = fitted_rules(preset_rules, verifiers_among(nodes))
    with run_devnet(folder, members, fitted, tariff, choice, say) as running:
        try:
            yield running
        finally:
            say("Stopping the devnet.")


def _mind(running: "Devnet") -> None:
    """A node that stops is reported, and the rest carry on, as a real network would."""
    alive = list(running.nodes.all)
    while alive:
        time.sleep(0.5)
        for child in list(alive):
            try:
                child.require_running()
            except LocalError as error:
                say(str(error))
                alive.remove(child)
    raise LocalError("Every node has stopped.")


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
