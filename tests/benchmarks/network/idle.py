"""A stock trainer and verifier, seated and connected, with nothing to do."""

import time

import psutil

from node.runtime.devnet_plan import devnet_node
from tests.benchmarks.common import say
from tests.benchmarks.network.delivery import total

SETTLING_S = 20


def measure(devnet, folder, peers, window_s):
    from tests.tiny import make_tiny_llama  # Importing torch takes seconds.

    make_tiny_llama(folder / "model")
    flags = ["--trainer", "--verifier", "--model", str(folder / "model")]
    devnet.start([devnet_node(folder / "idle", flags)])
    child = devnet.nodes.all[-1]
    node = psutil.Process(child.process.pid)
    time.sleep(SETTLING_S)

    def family():
        return [node, *node.children(recursive=True)]

    def cpu_s():
        return sum(sum(process.cpu_times()[:4]) for process in family())

    rss_bytes, before_s, started = 0, cpu_s(), time.monotonic()
    while time.monotonic() < started + window_s:
        time.sleep(1)
        rss_bytes = max(rss_bytes, sum(process.memory_info().rss for process in family()))
    percent = 100 * (cpu_s() - before_s) / (time.monotonic() - started)
    child.require_running()
    with_it = total(peers, "connections")
    child.process.terminate()
    child.process.wait()
    time.sleep(1)
    result = {
        "idle_rss_mb": round(rss_bytes / 1e6, 1),
        "idle_cpu_percent": round(percent, 2),
        "idle_connections": with_it - total(peers, "connections"),
    }
    say(f"idle: {result}")
    return result
