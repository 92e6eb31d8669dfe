"""Chains for tests to run against, each in its own process and on loopback."""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent
START_TIMEOUT_S = 120


def wait_until(condition, timeout_s=START_TIMEOUT_S, poll_s=0.02):
    """Poll `condition`, and return its first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} was still false after {timeout_s} s")
        time.sleep(poll_s)
    return value


def chain_command(folder, *flags):
    return [sys.executable, "-m", "bootstrap.chain", "--dir", str(folder), *map(str, flags)]


@contextmanager
def embedded_chain_process(folder, *flags, stderr=None):
    """Yield the chain's process and its URL, for tests that stop or kill it."""
    command = chain_command(folder, "--supervised", *flags)
    with _running(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr) as process:
        line = process.stdout.readline()
        if not line:
            raise RuntimeError(f"The chain exited with status {process.wait()} before listening.")
        yield process, json.loads(line)["url"]


@contextmanager
def embedded_chain(folder, *flags):
    """Yield the URL of the embedded chain, run with flags such as "--faucet"."""
    with embedded_chain_process(folder, *flags) as (_, url):
        yield url


@contextmanager
def anvil_chain(*flags, mining=("--block-time", "1")):
    """Yield the URL of an anvil that mines every second. Mark tests that use it `full`."""
    # The binary itself: the package's Node launcher would leave it behind when killed.
    binary = next(ROOT.glob(".tools/node_modules/@foundry-rs/anvil-*/bin/anvil"), None)
    if binary is None:
        raise RuntimeError("anvil is not installed. Run `make anvil`.")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "anvil.log"
        command = [binary, "--host", "127.0.0.1", "--port", "0", *mining]
        command += ["--hardfork", "prague", "--cache-path", folder, *map(str, flags)]
        with log.open("w") as output, _running(command, stdout=output, stderr=output) as process:

            def listening():
                if process.poll() is not None:
                    raise RuntimeError(f"anvil exited:\n{log.read_text()}")
                return re.search(r"Listening on (127\.0\.0\.1:\d+)\n", log.read_text())

            yield f"http://{wait_until(listening)[1]}"


@contextmanager
def _running(command, **streams):
    with subprocess.Popen(command, cwd=ROOT, **streams) as process:
        try:
            yield process
        finally:
            process.kill()
