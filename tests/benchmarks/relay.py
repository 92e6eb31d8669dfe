"""One blob between two peers that cannot be dialled, each in its own process, as is the relay."""

import json
import math
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import trio

from node.net import relay
from node.net.host import open_network
from tests.benchmarks.common import finish, say
from tests.node.net.peers import LOOPBACK, echo, key, noise, seed, until

BLOB_MB = 200
RELAY, SENDER, RECEIVER = range(3)


async def be_relay(bytes_per_s):
    relay.MAX_BYTES_PER_S = float(bytes_per_s)
    async with open_network(seed(RELAY), [LOOPBACK], relay=True) as network:
        print(network.addresses()[0], flush=True)
        await trio.to_thread.run_sync(sys.stdin.read)


async def be_sender(address, path):
    async def provide(_caller, _name):
        return Path(path)

    async with open_network(seed(SENDER), []) as network:
        network.serve("echo", echo)
        network.serve_blobs(provide)
        await network.join([address])
        await until(lambda: network.reachability().relays)
        print("reserved", flush=True)
        await trio.to_thread.run_sync(sys.stdin.read)


async def time_fetch(address, destination):
    async with open_network(seed(RECEIVER), []) as network:
        await network.join([address])
        await trio.sleep(2)  # The sender's new record reaches the relay at its next upkeep.
        await network.request(key(SENDER), "echo", b"")
        started = time.monotonic()
        await network.fetch(key(SENDER), b"", destination, max_bytes=BLOB_MB * 10**6)
        return time.monotonic() - started


@contextmanager
def started(*arguments):
    """Gives its first line. Closing its input ends it."""
    command = [sys.executable, "-m", __spec__.name, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process.stdout.readline().decode().strip(), psutil.Process(process.pid)


def measure(blob, bytes_per_s):
    copy = blob.with_name("copy")
    with started("relay", bytes_per_s) as (address, process), started("sender", address, blob):
        cpu_s = -sum(process.cpu_times()[:2])
        seconds = trio.run(time_fetch, address, copy)
        cpu_s += sum(process.cpu_times()[:2])
        rss_bytes = process.memory_info().rss
    copy.unlink()
    found = {"mb_s": round(BLOB_MB / seconds, 1), "relay_rss_mb": round(rss_bytes / 10**6)}
    found["relay_cpu_s_per_gb"] = round(cpu_s * 1000 / BLOB_MB, 1)
    say(json.dumps(found))
    return found


def main():
    with tempfile.TemporaryDirectory() as folder:
        blob = Path(folder) / "blob"
        with blob.open("wb") as file:
            file.writelines(noise(10**6, number) for number in range(BLOB_MB))
        limits = {"limited": relay.MAX_BYTES_PER_S, "unlimited": math.inf}
        finish({name: measure(blob, bytes_per_s) for name, bytes_per_s in limits.items()})


if __name__ == "__main__":
    if len(sys.argv) > 1:
        trio.run({"relay": be_relay, "sender": be_sender}[sys.argv[1]], *sys.argv[2:])
    else:
        main()
