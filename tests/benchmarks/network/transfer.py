"""One large blob through `Network.fetch`, between two processes."""

import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import trio

from node.common.concurrency import in_thread
from node.net.host import open_network
from tests.benchmarks.common import peak_rss_mb, say

ROUNDS = 3
_MB = 10**6


def measure(folder, size_mb):
    source, chance = folder / "blob", random.Random(0)
    with source.open("wb") as file:
        for _ in range(size_mb):
            file.write(chance.randbytes(_MB))
        file.flush()
        os.fsync(file.fileno())
    seconds, sender_rss_mb, receiver_rss_mb, _ = _transfer(source, ROUNDS)
    speeds = [round(size_mb / each, 1) for each in seconds]
    result = {
        "transfer_mb_s": statistics.median(speeds),
        "transfer": {
            "size_mb": size_mb,
            "rounds_mb_s": speeds,
            "sender_peak_rss_mb": sender_rss_mb,
            "receiver_peak_rss_mb": receiver_rss_mb,
        },
    }
    say(f"transfer: {result}")
    return result


def cpu_to_send(source):
    """The processor seconds that sending a file once costs both ends together."""
    return _transfer(source, 1)[-1]


def _transfer(source, rounds):
    command = [sys.executable, "-m", __name__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, source], **pipes) as sender:
        address = sender.stdout.readline().strip()
        fetched = subprocess.run([*command, source, address, str(rounds)], check=True, **pipes)
        sender_rss_mb, sender_cpu_s = json.loads(sender.communicate()[0])
    seconds, receiver_rss_mb, receiver_cpu_s = json.loads(fetched.stdout)
    return seconds, sender_rss_mb, receiver_rss_mb, sender_cpu_s + receiver_cpu_s


async def _send(source):
    async def provide(_caller, _name):
        os.utime(source)  # So that every round includes the sender's hashing.
        return source

    async with open_network(b"s" * 32, ["/ip4/127.0.0.1/tcp/0"]) as network:
        network.serve_blobs(provide)
        print(network.addresses()[0], flush=True)
        idle_s = time.process_time()
        await in_thread(sys.stdin.read)
    print(json.dumps([peak_rss_mb(), time.process_time() - idle_s]))


async def _receive(source, address, rounds):
    copy, seconds = source.with_name("copy"), []
    async with open_network(b"r" * 32, []) as network:
        (sender,) = await network.join([address])
        idle_s = time.process_time()
        for _ in range(int(rounds)):
            started = time.monotonic()
            await network.fetch(sender, b"blob", copy, max_bytes=source.stat().st_size)
            seconds.append(time.monotonic() - started)
            copy.unlink()
    print(json.dumps([seconds, peak_rss_mb(), time.process_time() - idle_s]))


if __name__ == "__main__":
    trio.run(_receive if sys.argv[2:] else _send, Path(sys.argv[1]), *sys.argv[2:])
