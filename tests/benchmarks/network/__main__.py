"""Real peers on loopback: delivery of announcements, a large transfer, and an idle node's cost."""

import argparse
import os
import tempfile
import time
from pathlib import Path

from bootstrap.devnet import ChainOptions, run_devnet
from node.runtime.devnet_plan import devnet_node
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from tests.benchmarks.common import finish, say
from tests.benchmarks.network import delivery, idle, transfer
from tests.chains import ROOT

PARTS = ("transfer", "idle", "delivery")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="run this part alone")
    parser.add_argument("--peers", type=int, default=32)
    parser.add_argument("--tasks", type=int, default=160, help="in each scenario")
    parser.add_argument("--transfer-mb", type=int, default=500)
    parser.add_argument("--idle-s", type=int, default=120)
    given = parser.parse_args()
    if given.peers < 5 or given.tasks < given.peers:
        parser.error("it takes at least 5 peers, and a task for each")
    parts, started = given.only or PARTS, time.monotonic()
    results = {"load_before": round(os.getloadavg()[0], 1)}
    os.environ["PYTHONPATH"] = str(ROOT)
    with tempfile.TemporaryDirectory(prefix="peertune-network-") as name:
        if "transfer" in parts:
            results |= transfer.measure(Path(name), given.transfer_mb)
        if {"idle", "delivery"} & set(parts):
            results |= among_peers(Path(name), parts, given)
    finish(results | {"seconds": round(time.monotonic() - started)})


def among_peers(folder, parts, given):
    module = "tests.benchmarks.network.peer"
    members = [
        devnet_node(folder / f"peer-{index}", [], module) for index in range(given.peers - 1)
    ]
    members.append(devnet_node(folder / "flooder", ["--flooder"], module))
    results = {"peers": given.peers}
    with run_devnet(folder, members, DEVNET_RULES, DEVNET_TARIFF, ChainOptions(), say) as devnet:
        peers = list(devnet.nodes.all)
        if "idle" in parts:  # First, while no task is open.
            results |= idle.measure(devnet, folder, peers, given.idle_s)
        if "delivery" in parts:
            results |= delivery.measure(peers, given.tasks)
    return results


if __name__ == "__main__":
    main()
