"""Announcements among the peers: how many arrive, how soon, and at what cost."""

import itertools
import json
import time

from tests.benchmarks.common import say, wilson_interval
from tests.chains import wait_until

ARRIVAL_LIMIT_S = 30
TASKS_PER_S = 4
COST_MESSAGES_PER_S = 20
COST_WINDOW_S = 15
_POSTING_TIMEOUT_S = 300
_seeds = itertools.count()


def command(peers, name, arguments=lambda _: {}):
    """Send every peer a command at once, and gather the answers."""
    for index, peer in enumerate(peers):
        peer.process.stdin.write(json.dumps([name, arguments(index)]).encode() + b"\n")
        peer.process.stdin.flush()
    answers = []
    for peer in peers:
        if not (line := peer.process.stdout.readline()):
            peer.process.wait()
            peer.require_running()
        answers.append(json.loads(line))
    return answers


def total(peers, count):
    return sum(counts[count] for counts in command(peers, "counts"))


def scenario(name, peers, tasks, *, gossip=True):
    """The peers take turns to post a task and announce it once. All others should get it."""
    say(f"{name}: {tasks} tasks among {len(peers)} peers")
    earlier = {task for times in command(peers, "times") for task in times["announced"]}

    def share(index):
        delays_s = [turn / TASKS_PER_S for turn in range(index, tasks, len(peers))]
        return {"seeds": [next(_seeds) for _ in delays_s], "delays_s": delays_s, "gossip": gossip}

    started = time.monotonic()
    command(peers, "post", share)
    time.sleep(tasks / TASKS_PER_S)
    wait_until(lambda: total(peers, "announced") == len(earlier) + tasks, _POSTING_TIMEOUT_S, 1)
    posted = time.monotonic()
    while True:
        time.sleep(3)
        is_late = time.monotonic() > posted + ARRIVAL_LIMIT_S
        times = command(peers, "times")
        arrived, gossiped = (_delays(times, earlier, route) for route in ("arrived", "gossiped"))
        pairs = tasks * (len(peers) - 1)
        if is_late or len(gossiped if gossip else arrived) == pairs:
            break
    result = {
        "pairs": pairs,
        "posting_s": round(posted - started),
        "delivery": len(arrived) / pairs,
        "delivery_interval": wilson_interval(len(arrived), pairs),
        "by_gossip": round(len(gossiped) / pairs, 5),
    }
    for key, part in {"median_s": 0.5, "p99_s": 0.99, "slowest_s": 1}.items():
        result[key] = round(sorted(arrived)[int(part * (len(arrived) - 1))], 2) if arrived else None
    say(f"  {result}")
    return result


def _delays(times, earlier, route):
    """Of each pair of a task and another peer than its requester, if it arrived in time."""
    delays_s = (
        receiver[route][task] - announced_at
        for requester in times
        for task, announced_at in requester["announced"].items()
        for receiver in times
        if task not in earlier and receiver is not requester and task in receiver[route]
    )
    return [max(delay_s, 0) for delay_s in delays_s if delay_s <= ARRIVAL_LIMIT_S]


def gossip_cost(peers):
    """What the peers spend while they repeat announcements, less what they spend in silence."""
    messages = COST_MESSAGES_PER_S * COST_WINDOW_S

    def spent(count):
        before, started = command(peers, "counts"), time.monotonic()
        sizes = command(
            peers,
            "repeat",
            lambda index: {
                "delays_s": [turn / COST_MESSAGES_PER_S for turn in range(index, count, len(peers))]
            },
        )
        time.sleep(max(started + COST_WINDOW_S + 4 - time.monotonic(), 0))  # Until IHAVEs end.
        after = command(peers, "counts")
        used = [
            sum(new[name] - old[name] for old, new in zip(before, after, strict=True))
            for name in ("cpu_s", "sent_bytes", "accepted")
        ]
        return *used, sizes[0]

    quiet_s, quiet_bytes, *_ = spent(0)
    busy_s, busy_bytes, accepted, size = spent(messages)
    result = {
        "messages_per_s": COST_MESSAGES_PER_S,
        "message_bytes": size,
        # Short of 1, the machine fell behind, and the costs are too low.
        "arrived_in_window": round(accepted / messages / (len(peers) - 1), 4),
        "cpu_ms_per_message_per_node": round(1000 * (busy_s - quiet_s) / messages / len(peers), 2),
        "bytes_per_message_per_node": round((busy_bytes - quiet_bytes) / messages / len(peers)),
    }
    say(f"gossip cost: {result}")
    return result


def measure(peers, tasks):
    """The first of `peers` is the bootstrap peer, and the last one floods."""
    command(peers[1:4], "join_pool")
    scenarios = {"healthy": scenario("healthy", peers, tasks)}
    cost = gossip_cost(peers)
    pull_alone = scenario("no gossip", peers, tasks, gossip=False)
    peers[0].process.kill()
    scenarios["bootstrap_dead"] = scenario("bootstrap peer dead", peers[1:], tasks)
    honest = peers[1:-1]
    command(peers[-1:], "flood")
    flooded = scenario("bootstrap peer dead, one peer flooding", honest, tasks)
    scenarios["bootstrap_dead_and_flooding"] = flooded | {
        "flood": command(peers[-1:], "flooded")[0],
        "peers_graylisted": total(honest, "graylisted"),
    }
    return {
        "delivery": min(each["delivery"] for each in scenarios.values()),
        "arrival_limit_s": ARRIVAL_LIMIT_S,
        "scenarios": scenarios,
        "pull_alone": pull_alone,
        "gossip_cost": cost,
    }
