"""The entry point. Commands import what is heavy only when they run, so --help is quick."""

import json
import signal
import sys
from pathlib import Path

import click

from node.cli import (
    chat,
    check,
    dashboard,
    demo,
    devnet,
    doctor,
    jobs,
    key,
    merge,
    node,
    receipts,
    reputation,
    submit,
    upgrade,
    wallet,
)
from node.cli.options import home_option
from node.cli.output import complain
from protocol.errors import PeertuneError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="peertune")
@home_option
def peertune(home: Path) -> None:
    """Pay a stranger's machine to fine-tune a LoRA adapter, and know what you got.

    A requester submits a job, a trainer trains it, and verifiers picked at random recompute some
    of its steps. A chain, the network's shared record, holds the money and pays by their verdict.
    Start with `peertune demo`.
    """


for command in (
    demo.demo,
    devnet.devnet,
    node.node,
    submit.submit,
    jobs.jobs,
    jobs.status,
    jobs.peers,
    jobs.logs,
    jobs.cancel,
    jobs.download,
    dashboard.dashboard,
    chat.chat,
    merge.merge,
    check.check,
    receipts.verify,
    receipts.ledger,
    reputation.reputation,
    wallet.wallet,
    key.key,
    doctor.doctor,
    upgrade.upgrade,
):
    peertune.add_command(command)


def main(classes: object = None) -> None:
    """Run the command line. `classes` replace the stock role classes in `peertune node`."""
    # Stopping by any of these unwinds alike, so no child process is left behind.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As nohup sets.
            signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(peertune.main(prog_name="peertune", standalone_mode=False, obj=classes))
    except click.Abort:
        sys.exit(130)
    except click.ClickException as error:
        error.show()
        _fail(error.format_message(), error.exit_code)
    except PeertuneError as error:
        complain(str(error))
        _fail(str(error), 1)


def _fail(message: str, status: int) -> None:
    if "--json" in sys.argv:
        click.echo(json.dumps({"error": message}))
    sys.exit(status)
