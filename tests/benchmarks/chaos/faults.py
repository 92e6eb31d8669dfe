"""Seeded kills, freezes and partitions, several at a time."""

import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from tests.benchmarks.common import say

MEAN_GAP_S = 8
SHORT_S = (1, 25)
# Past a devnet's times to accept, answer and reveal, so that deadlines lapse too.
LONG_S, LONG_SHARE = (60, 120), 0.06
WEIGHTS = {
    "kill node": 30,
    "kill bootstrap": 7,
    "kill chain": 7,
    "kill worker": 10,
    "freeze node": 20,
    "freeze chain": 4,
    "partition": 22,
}


class Faults:
    def __init__(self, devnet, machines, never_killed, seed):
        """`machines` are by node name, and the bootstrap peer's is the first."""
        self.done = Counter()
        self._devnet = devnet
        self._machines = machines
        self._never_killed = never_killed
        self._chance = random.Random(seed)
        self._busy = set()
        self._restarting = threading.Lock()

    def inflict_until(self, stop):
        """Returns with everything running again."""
        with ThreadPoolExecutor(len(self._machines) + 2) as pool:
            running = []
            while not stop.wait(self._chance.expovariate(1 / MEAN_GAP_S)):
                kind = self._chance.choices(list(WEIGHTS), list(WEIGHTS.values()))[0]
                target, seed = self._target_of(kind), self._chance.random()
                is_long = self._chance.random() < LONG_SHARE and "chain" not in kind
                seconds = self._chance.uniform(*(LONG_S if is_long else SHORT_S))
                if target not in self._busy:
                    self._busy.add(target)
                    running.append(pool.submit(self._inflict, kind, target, seconds, seed))
                for fault in running:
                    if fault.done():
                        fault.result()
            for fault in running:
                fault.result()

    def _target_of(self, kind):
        bootstrap, *others = self._machines
        match kind:
            case "kill node":
                return self._chance.choice([x for x in others if x != self._never_killed])
            case "kill bootstrap":
                return bootstrap
            case "kill worker" | "freeze node":
                return self._chance.choice([bootstrap, *others])
        return "The chain" if "chain" in kind else "the network"

    def _inflict(self, kind, target, seconds, seed):
        chance = random.Random(seed)
        if kind == "partition":
            happened = self._partition(seconds, chance)
        else:
            children = self._devnet.chain if "chain" in kind else self._devnet.nodes
            with self._restarting:
                child = next(each for each in children.all if each.name == target)
            child.require_running()  # Nothing may die but by our hand.
            if kind == "kill worker":
                happened = _kill_a_worker(child, chance)
            elif kind.startswith("freeze"):
                happened = _freeze(child, seconds)
            else:
                happened = self._kill(children, child, seconds)
        if happened:
            self.done[kind] += 1
            say(f"{time.strftime('%X')} over: {kind}, {target}, {seconds:.0f} s")
        self._busy.discard(target)

    def _kill(self, children, child, seconds):
        child.process.kill()
        child.process.wait()
        time.sleep(seconds)
        machine = self._machines.get(child.name) or next(iter(self._machines.values()))
        with self._restarting, machine.inside():
            children.restart(child)
        return True

    def _partition(self, seconds, chance):
        """Those that are cut off from the first machine lose the chain too."""
        machines = list(self._machines.values())
        cut_off = chance.sample(machines[1:], chance.randint(1, len(machines) // 2))
        rest = [each for each in machines[chance.randint(0, 1) :] if each not in cut_off]
        pairs = [pair for a in cut_off for b in rest for pair in ((a, b), (b, a))]
        for a, b in pairs:
            a.lose_packets_to(b)
        time.sleep(seconds)
        for a, b in pairs:
            a.reach(b)
        return True


def _kill_a_worker(child, chance):
    with suppress(IndexError, psutil.NoSuchProcess):
        chance.choice(psutil.Process(child.process.pid).children()).kill()
        return True
    return False


def _freeze(child, seconds):
    child.process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    child.process.send_signal(signal.SIGCONT)
    return True
