"""The command `node`, which runs a peer until it is signalled."""

import os
import signal
import threading
from typing import Any, NoReturn

import click

from node.cli.node_options import node_command, read_config
from node.common.config import NodeConfig
from node.common.imports import importing_libraries
from node.common.logs import start_logging
from node.worker.torchrun import HelperConfig, ProcessRank, helper_command, torchrun_rank


@node_command
@click.option("--supervised", is_flag=True, help="Stop when standard input closes.")
@click.pass_context
def node(context: click.Context, /, supervised: bool, **given: Any) -> None:
    """Run a node until Ctrl-C.

    Every node can submit jobs. With --trainer or --verifier it also earns from others' jobs.

    A flag such as --max-tokens can also be set as PEERTUNE_MAX_TOKENS, or in the config file.
    """
    config, classes = read_config(context, given), context.obj
    if (place := torchrun_rank()) and place.rank:
        _become_helper(config, place)
    if supervised:
        threading.Thread(target=_stop_at_end_of_input, daemon=True).start()
    start_logging(config.log_format, config.log_level)

    with importing_libraries():
        import trio

        from node.common.concurrency import background_tasks
        from node.runtime.run import run_node
        from node.runtime.services import RoleClasses
        from node.store.home import Home
        from protocol.identity import Keys

    keys = Keys(Home(config.home).seed())  # Here, where Ctrl-C still ends a prompt.

    async def run_until_signalled() -> None:
        signals = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signals.append(signal.SIGHUP)
        with trio.open_signal_receiver(*signals) as received:
            async with background_tasks(
                lambda: run_node(
                    config, keys, classes if isinstance(classes, RoleClasses) else RoleClasses()
                )
            ):
                await anext(received)

    trio.run(run_until_signalled)


def _become_helper(config: NodeConfig, place: ProcessRank) -> NoReturn:
    """Become a training process. Under torchrun only the first is the node, with a key and home."""
    from node.models.resolve import resolve_model
    from node.worker.environment import training_environment

    folders = {x.pin.id.hex(): str(x.folder) for x in map(resolve_model, config.models)}
    command = helper_command(HelperConfig(place, config.device, config.threads, None, folders))
    os.execve(command[0], command, training_environment())


def _stop_at_end_of_input() -> None:
    while os.read(0, 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
