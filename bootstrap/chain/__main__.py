"""The embedded chain's command line."""

import argparse
import os
import signal
import sys
import threading
from pathlib import Path

from protocol.errors import PeertuneError


def main() -> None:
    arguments = _parse_arguments()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _stop)
    if arguments.supervised:
        threading.Thread(target=_stop_at_end_of_input, daemon=True).start()

    # Only now: importing py-evm takes a second, and a stop during it should be quiet too.
    from bootstrap.chain.run import run_chain

    try:
        run_chain(
            arguments.dir,
            arguments.host,
            arguments.port,
            arguments.block_time,
            faucet=arguments.faucet,
            time_travel=arguments.time_travel,
        )
    except PeertuneError as error:
        sys.exit(str(error))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bootstrap.chain",
        description="Run the built-in chain. Prints its URL and chain id as one line of JSON.",
    )
    add = parser.add_argument
    add("--dir", type=Path, required=True, help="folder to create or resume the chain in")
    add("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    add("--port", type=int, default=0, help="port to listen on (default: any free one)")
    add("--block-time", type=_block_time, default=1, help="seconds between blocks (default: 1)")
    add("--faucet", action="store_true", help="let every caller spend from a very rich account")
    add("--time-travel", action="store_true", help="let every caller mine and advance the clock")
    add("--supervised", action="store_true", help="exit when standard input is closed")
    return parser.parse_args()


def _block_time(text: str) -> int:
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0.0
    if seconds < 1 or not seconds.is_integer():
        raise argparse.ArgumentTypeError(
            "give a whole number of seconds, 1 or more: each block needs a later timestamp"
        )
    return int(seconds)


def _stop(*_: object) -> None:
    # Everything acknowledged is already committed, so there is nothing to wait for.
    os._exit(0)


def _stop_at_end_of_input() -> None:
    try:
        while os.read(0, 4096):
            pass
    finally:
        _stop()


if __name__ == "__main__":
    main()
