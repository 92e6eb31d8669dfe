"""Real jobs through real processes, which are killed, frozen and cut off from each other."""

import argparse
import itertools
import os
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

from bootstrap.devnet import ChainOptions, run_devnet
from bootstrap.listen_config import ListenConfig
from node.chain.follower import reader_for
from node.results.verify import verify_folder
from node.runtime.devnet_plan import devnet_node
from node.runtime.joining import FAUCET_WEI
from node.store.home import Home
from node.wallet.history import read_history
from protocol.rules import DEVNET_TARIFF
from protocol.v2.rules import DEVNET_RULES
from protocol.v2.votes import SeatFault
from protocol.votes import Verdict
from tests.benchmarks.chaos import evidence
from tests.benchmarks.chaos.faults import Faults
from tests.benchmarks.chaos.lan import HUB_IP, make_lan, start_again_inside
from tests.benchmarks.chaos.users import CUTS, run_job
from tests.benchmarks.common import finish, say
from tests.benchmarks.market.books import errors_wei, read_state
from tests.chains import wait_until
from tests.tiny import make_tiny_llama, write_examples

# All verify, which leaves seven seats beside a task's parties: enough for a jury.
NEVER_KILLED = "steady"
REQUESTERS = ("bootstrap", "requester", NEVER_KILLED)
TRAINERS = ("trainer-1", "trainer-2", "trainer-3", NEVER_KILLED)
NODES = tuple(dict.fromkeys([*REQUESTERS, *TRAINERS, "verifier-1", "verifier-2", "verifier-3"]))
JOBS_AT_ONCE = 10  # For each requester.


def plan(folder, model, machines):
    for name, machine in machines.items():
        flags = ["--verifier", "--model", str(model), "--threads", "1"]
        if name in TRAINERS:
            flags.append("--trainer")
        if machine.ip != HUB_IP:
            flags += ["--listen", f"/ip4/{machine.ip}/tcp/4001"]
        yield devnet_node(folder / name, flags)


def run_users(folder, model, machines, is_enough):
    numbers = itertools.count()

    def use(name):
        jobs = []
        with machines[name].inside():
            while not is_enough(number := next(numbers)):
                data_file = write_examples(folder / "data" / f"{number}.jsonl", 40, seed=number)
                jobs.append(run_job(folder / name, model, data_file, CUTS[number % len(CUTS)]))
        return jobs

    users = REQUESTERS * JOBS_AT_ONCE
    with ThreadPoolExecutor(len(users)) as pool:
        return [job for jobs in pool.map(use, users) for job in jobs]


def is_delivered(job, home):
    """Accepted, with an adapter in hand whose receipt holds against the chain."""
    if job["verdict"] != "accepted" or not (Path(job["result"]) / "adapter_config.json").exists():
        return False
    return verify_folder(Path(job["result"]), home, None, offline=False)["checked_on_chain"]


def judge(devnet, members, jobs):
    network, addresses = devnet.network, [each.address for each in members]
    reader, home = reader_for(network), Home(members[0].home)
    state = read_state(reader, network)

    def is_settled():
        read_state(reader, network, state)
        return not state.open_tasks and not any(map(state.owed_wei, addresses))

    with suppress(TimeoutError):
        wait_until(is_settled, poll_s=1)
    movements = read_history(home, None, everyone=True)["movements"]
    errors = errors_wei(reader, network, movements, addresses, FAUCET_WEI)
    ended, tasks = [job for job in jobs if job], list(state.tasks.values())
    in_hand = [job for job in ended if is_delivered(job, home)]
    outcomes = (each["outcome"] for job in in_hand for each in (job, *job["earlier_tasks"]))
    delivered = sum(outcome == "accepted" for outcome in outcomes)
    fates = (x["fate"] for job in ended for each in job["rounds"] for x in each["shards"])
    refunded = sum(task.outcome not in (None, Verdict.ACCEPTED) for task in tasks)
    burned = [x for address in addresses for x in state.burned(address) if x.amount_wei]
    faults = Counter(each.fault for each in burned)
    seconds = [job["seconds"] for job in ended]
    return {
        "tasks": len(tasks),
        "delivered": delivered,
        "refunded": refunded,
        # Still open, paid for and not in hand, in a job that never ended, or pay not collected.
        "stuck": max(len(tasks) - delivered - refunded, len(jobs) - len(ended))
        + sum(bool(state.owed_wei(each)) for each in addresses),
        "ledger_error_wei": sum(errors.values()),
        "honest_convicted": evidence.convictions(tasks, faults),
        "sent_twice": dict(evidence.sent_twice(reader, network)),
        "jobs": len(jobs),
        "jobs_complete": sum(job["complete"] for job in in_hand),
        "jobs_of_several_tasks": sum(job["planned_rounds"] > 1 for job in ended),
        "fates": Counter(fates),
        "outcomes": Counter(task.outcome.name.lower() for task in tasks if task.outcome),
        "lapses": Counter(x.lapse.name.lower() for task in tasks for x in task.attempts),
        "absent_verifiers": faults[SeatFault.ABSENT] + faults[SeatFault.UNREVEALED],
        "stakes_burned_wei": sum(x.amount_wei for x in burned),
        "disputes": evidence.disputes(tasks),
        "median_job_s": round(statistics.median(seconds)),
        "longest_job_s": round(max(seconds)),
    }


def measure(folder, least_tasks, least_faults, seed):
    os.environ["HF_HUB_OFFLINE"] = "1"
    model = make_tiny_llama(folder / "model")
    machines = dict(zip(NODES, make_lan(len(NODES)), strict=True))
    first, *others = members = list(plan(folder, model, machines))
    choice, stop = ChainOptions(listen=ListenConfig(HUB_IP, 4000), faucet=True), threading.Event()
    with run_devnet(folder, [first], DEVNET_RULES, DEVNET_TARIFF, choice, say) as devnet:
        for each in others:
            with machines[each.home.name].inside():
                devnet.start([each])
        faults, started = Faults(devnet, machines, NEVER_KILLED, seed), time.monotonic()
        with ThreadPoolExecutor(2) as pool:
            inflicting = pool.submit(faults.inflict_until, stop)
            watching = pool.submit(evidence.watch_resources, devnet, stop)

            def is_enough(number):
                has_all = number >= least_tasks and faults.done.total() >= least_faults
                return has_all or inflicting.done()

            try:
                jobs = run_users(folder, model, machines, is_enough)
            finally:
                stop.set()
            inflicting.result()
        seconds = round(time.monotonic() - started)
        time.sleep(10)  # Whatever was killed last is starting.
        for child in [*devnet.chain.all, *devnet.nodes.all]:
            child.require_running()
        return judge(devnet, members, jobs) | {
            "faults": faults.done.total(),
            "faults_by_kind": faults.done,
            "tracebacks": evidence.tracebacks(folder),
            "seconds": seconds,
            "resources": evidence.over_time(watching.result(), NEVER_KILLED),
        }


if __name__ == "__main__":
    start_again_inside()
    parser = argparse.ArgumentParser()
    parser.add_argument("--tasks", type=int, default=200)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dir", help="A new folder in which to keep the homes and logs.")
    asked = parser.parse_args()
    place = nullcontext(asked.dir) if asked.dir else tempfile.TemporaryDirectory(prefix="chaos-")
    with place as folder:
        finish(measure(Path(folder).resolve(), asked.tasks, asked.faults, asked.seed))
