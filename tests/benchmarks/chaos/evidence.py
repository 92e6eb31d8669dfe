"""What the chain, the logs and the operating system say about a run."""

import time
from collections import Counter
from contextlib import suppress

import psutil
from eth_utils.abi import function_abi_to_4byte_selector

from contracts.artifact import V2_NAMES, load_artifact
from protocol.v2.votes import SeatFault
from protocol.votes import Verdict

# Each has a reason to be sent once at most. Moving a task on, or taking a seat again, has more.
_ONCE = {"register", "post", "accept", "commit", "commit_window", "dispute", "waive"}
_ONCE |= {"commit_vote", "reveal_vote", "commit_finding", "reveal_finding"}


def watch_resources(devnet, stop):
    """Every 5 s: each process's megabytes and open files, by name."""
    samples, started = [], time.monotonic()
    while not stop.wait(5):
        sample = {}
        for child in [*devnet.chain.all, *devnet.nodes.all]:
            with suppress(psutil.Error):
                process = psutil.Process(child.process.pid)
                sample[child.name] = process.memory_info().rss / 1e6, process.num_fds()
        samples.append((time.monotonic() - started, sample))
    return samples


def over_time(samples, never_killed, parts=6):
    """The most in each part of the run. A kill would hide a leak, so one node stands apart."""
    size, rows = -(-len(samples) // parts), []
    for part in (samples[at : at + size] for at in range(0, len(samples), size)):
        row = {"until_s": round(part[-1][0])}
        for label, is_wanted in {
            "never_killed": lambda name: name == never_killed,
            "any_node": lambda name: name != "The chain",
            "chain": lambda name: name == "The chain",
        }.items():
            found = [x for _, sample in part for name, x in sample.items() if is_wanted(name)]
            row[f"{label}_mb"] = round(max(megabytes for megabytes, _ in found))
            row[f"{label}_files"] = max(files for _, files in found)
        rows.append(row)
    return rows


def disputes(tasks):
    heard = (each for task in tasks if task.check for each in task.check.disputes)
    return Counter(f"{x.kind.name} {x.outcome and x.outcome.name}".lower() for x in heard)


def convictions(tasks, seat_faults):
    """Everyone here is honest, so any verdict that takes a bond, or finds a lie, counts."""
    trainers = sum(task.outcome in (Verdict.FORGED, Verdict.WITHHELD) for task in tasks)
    away = (SeatFault.ABSENT, SeatFault.UNREVEALED)
    return trainers + sum(count for fault, count in seat_faults.items() if fault not in away)


def sent_twice(reader, network):
    """Counts those that reverted too."""
    functions = (each for name in V2_NAMES for each in load_artifact(name).abi)
    once = {
        function_abi_to_4byte_selector(x): x["name"] for x in functions if x.get("name") in _ONCE
    }
    assert set(once.values()) == _ONCE
    sent = Counter(
        (once[bytes(each["input"][:4])], each["from"], bytes(each["input"]))
        for number in range(network.deploy_block, reader.head().block + 1)
        for each in reader.w3.eth.get_block(number, full_transactions=True)["transactions"]
        if bytes(each["input"][:4]) in once
    )
    return Counter(name for (name, *_), count in sent.items() for _ in range(count - 1))


def tracebacks(folder):
    return sum(log.read_text().count("Traceback") for log in folder.glob("*/node.log"))
