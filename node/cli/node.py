"""peertune node."""

import logging
import os
import re
import signal
import threading
from pathlib import Path

import click

from node.cli.options import PATH, POSITIVE, home_option, to_wei
from node.config import Asking, Caps, NodeConfig, available_cores


@click.command()
@click.option("--bootstrap", multiple=True, metavar="MULTIADDR", help="A peer to join through.")
@click.option("--join", type=PATH, metavar="NETWORK_FILE", help="Join by a network file.")
@click.option("--trainer", is_flag=True, help="Bid on tasks, and train them.")
@click.option("--verifier", is_flag=True, help="Stake in pools, and check others' work.")
@click.option("--model", "models", multiple=True, help="Serve this Hub name or folder; repeatable.")
@click.option(
    "--any-model", is_flag=True, help="Also fetch Hub models on demand, as without --model."
)
@click.option("--max-model-gb", type=POSITIVE, default=4.0, help="The largest to fetch on demand.")
@click.option(
    "--price",
    callback=to_wei,
    metavar="COINS",
    help="For a million tokens through a billion parameters. [default: the network's]",
)
@click.option("--min-bid", callback=to_wei, metavar="COINS", help="A price floor for any one task.")
@click.option("--max-tokens", type=click.IntRange(1), help="The longest task to bid on.")
@click.option("--max-row-tokens", type=click.IntRange(1), help="The longest row to train on.")
@click.option("--max-log-gb", type=POSITIVE, help="The most disk for one task. [default: all free]")
@click.option(
    "--listen",
    multiple=True,
    metavar="MULTIADDR",
    help="Where peers reach this node. [default: loopback]",
)
@click.option(
    "--api-port",
    type=click.IntRange(1, 65535),
    help="For the HTTP API, on loopback. [default: the last run's, if it is free]",
)
@click.option(
    "--api-job-cap",
    callback=to_wei,
    metavar="COINS",
    help="The largest budget of a job from an OpenAI client. [default: the network's stake]",
)
@click.option(
    "--api-day-cap",
    callback=to_wei,
    metavar="COINS",
    help="The most that such jobs spend in 24 hours. [default: three stakes]",
)
@click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
@click.option("--threads", type=click.IntRange(1), help="For each worker. [default: every core]")
@click.option("--supervised", is_flag=True, help="Stop when standard input closes.")
@home_option
@click.pass_obj
def node(
    cast: object,
    bootstrap: tuple[str, ...],
    join: Path | None,
    trainer: bool,
    verifier: bool,
    models: tuple[str, ...],
    any_model: bool,
    max_model_gb: float,
    price: int | None,
    min_bid: int | None,
    max_tokens: int | None,
    max_row_tokens: int | None,
    max_log_gb: float | None,
    listen: tuple[str, ...],
    api_port: int | None,
    api_job_cap: int | None,
    api_day_cap: int | None,
    device: str,
    threads: int | None,
    supervised: bool,
    home: Path,
) -> None:
    """Run a peer until Ctrl-C. Every node can request; flags add the other roles."""
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise click.BadParameter("expected auto, cpu, cuda or cuda:N", param_hint="--device")
    limits = (price, min_bid, max_tokens, max_row_tokens, max_log_gb)
    if not trainer and any(limit is not None for limit in limits):
        raise click.UsageError("--price, --min-bid and a trainer's limits go with --trainer.")
    if supervised:
        threading.Thread(target=_stop_at_end_of_input, daemon=True).start()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("node").setLevel(logging.INFO)
    config = NodeConfig(
        home=home,
        bootstrap=bootstrap,
        network_file=join,
        listen=listen,
        trainer=trainer,
        verifier=verifier,
        models=models,
        any_model=any_model or not models,
        max_model_bytes=_in_bytes(max_model_gb),
        asking=Asking(
            price,
            min_bid or 0,
            max_tokens,
            max_row_tokens,
            None if max_log_gb is None else _in_bytes(max_log_gb),
        ),
        api_port=api_port,
        api_caps=Caps(api_job_cap, api_day_cap),
        device=device,
        threads=threads or available_cores(),
    )

    import trio

    from node.concurrency import alongside
    from node.runtime import Cast, run_node

    async def run_until_signalled() -> None:
        signals = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signals.append(signal.SIGHUP)
        with trio.open_signal_receiver(*signals) as received:
            async with alongside(
                lambda: run_node(config, cast if isinstance(cast, Cast) else Cast())
            ):
                await anext(received)

    trio.run(run_until_signalled)


def _in_bytes(gigabytes: float) -> int:
    return int(min(1e6, gigabytes) * 1e9)


def _stop_at_end_of_input() -> None:
    while os.read(0, 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
