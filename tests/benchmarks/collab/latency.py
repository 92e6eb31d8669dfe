"""A simulation of one round: from starting the job until its merged adapter is in the home.

The requester, trainers, verifiers and contracts are the product's. The trainers also form the
pool. Or else one more machine like theirs is the only verifier, and makes the same checks alone.
"""

import json
import os
import random
import statistics
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, astuple, dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import trio
import trio.testing
from msgspec.structs import replace

from bootstrap.network_file import NetworkFile
from node.jobs.attempts import tasks_of
from node.jobs.request import JobRequest
from node.roles.requester import quote
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF, TRAINERS
from protocol.task import AuditMode
from tests.benchmarks.collab.chain import SharedChain
from tests.benchmarks.collab.nodes import Node
from tests.benchmarks.common import GSM8K, MODEL, data_file, say
from tests.simulation.chain import CHAIN_ID, DEPLOY_BLOCK

STEPS = 100
SEEDS = {4: 3, 8: 3, 16: 5, 32: 1, 64: 1}  # By trainers. The draws vary the parallel rounds alone.
IDLE_VERIFIERS = 24
CENTRAL_RULES = replace(DEVNET_RULES, group_size=1, appeal_size=0)
_IN_MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None


@cache
def _prepared():
    from tests.workbench import Workbench

    with tempfile.TemporaryDirectory() as folder:
        bench = Workbench(Path(folder), MODEL, data_file(GSM8K), precision="float32")
        model = SimpleNamespace(pin=bench.model.pin, folder=bench.model.folder, dimensions=None)
        return model, bench.prepared, (bench.folder / "rows").read_bytes()


@dataclass(frozen=True)
class Setting:
    trainers: int
    audit: AuditMode
    verifiers: int = 0  # On machines of their own. With none, the trainers form the pool.
    steps: int = STEPS


class World:
    def __init__(self, costs, setting, seed):
        self.costs, self.nodes, self.spec = costs, {}, None
        self.model, self.prepared, self.rows = _prepared()
        asked = {"steps": setting.steps, "trainers": setting.trainers, "audit": setting.audit}
        asked["precision"] = "float32"
        self._request = JobRequest(str(data_file(GSM8K)), MODEL, rounds=1, **asked)
        self._verifiers, self._seed = setting.verifiers, seed

    async def run(self, folder):
        self.folder, rules = folder, CENTRAL_RULES if self._verifiers == 1 else DEVNET_RULES
        self.chain = SharedChain(rules, random.Random(self._seed), self.costs.transaction_s)
        deployed = (
            CHAIN_ID,
            self.chain.contracts.addresses["Market"],
            DEPLOY_BLOCK,
            self.chain.deploy_block_hash,
        )
        self.network_file = NetworkFile(
            1, "http://127.0.0.1:1", *deployed, False, (), DEVNET_TARIFF
        )
        self.chain.open(self.network_file.id)
        roles = {f"trainer-{n}": (True, not self._verifiers) for n in range(self._request.trainers)}
        roles |= {f"verifier-{n}": (False, True) for n in range(self._verifiers)}
        roles["requester"] = False, False
        nodes = {name: Node(self, name) for name in roles}
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.chain.keep_mining)
            async with trio.open_nursery() as joining:
                for name, node in nodes.items():
                    joining.start_soon(self._join, node, *roles[name])
            for name, (trainer, verifier) in roles.items():
                nodes[name].start(nursery, trainer=trainer, verifier=verifier)
            requester = nodes["requester"].requester()
            nursery.start_soon(requester.run)
            seconds = await self._time_a_round(requester)
            nursery.cancel_scope.cancel()
        for node in nodes.values():
            node.peer.database.close()
        return seconds

    async def _join(self, node, trainer, verifier):
        chain, rules = node.peer.chain, node.peer.chain.contracts.rules
        await chain.send(chain.contracts.register(node.keys.identity(self.network_file.id)))
        if trainer:
            await chain.send(chain.contracts.join(TRAINERS, rules.stake_wei + rules.entry_wei))
        if verifier:
            await chain.send(chain.contracts.join(self.model.pin.id, rules.stake_wei))

    async def _time_a_round(self, requester):
        job, trainers = await requester.quote(self._request), self._request.trainers
        self.spec, began = job.plan.task_spec(0), trio.current_time()
        job = requester.start(job)
        while not (job.rounds or job.progress.why_stopped):
            await requester.jobs.changed(job.id)
            job = requester.jobs.find(job.id)
        tasks = tasks_of(job, self.chain.state)
        is_checked = all(x.ballot for task in tasks for check in task.checks for x in check.seats)
        if len(tasks) != trainers or len(job.rounds[0].tasks) != trainers or not is_checked:
            raise RuntimeError("A round went on without a shard or a vote.")
        return trio.current_time() - began + trainers * self.costs.merge_s


async def _inline(function, *arguments, **_options):
    await trio.lowlevel.checkpoint()
    return function(*arguments)


def simulate(costs, setting, seed):
    world = World(costs, setting, seed)
    with tempfile.TemporaryDirectory(dir=_IN_MEMORY) as folder, ExitStack() as stack:
        stack.enter_context(patch.object(trio.to_thread, "run_sync", _inline))
        stack.enter_context(patch.object(os, "fsync", lambda _file: None))
        stack.enter_context(patch.object(quote, "resolve_model", lambda _name: world.model))
        clock = trio.testing.MockClock(autojump_threshold=0)
        seconds = trio.run(world.run, Path(folder), clock=clock)
    say(json.dumps([*astuple(setting), seed, round(seconds)]))
    return seconds


# The same tokens by one trainer and by four, each at its default audit or at the other's.
SAME_TOKENS = {
    "one_trainer_sample": Setting(1, AuditMode.SAMPLE, IDLE_VERIFIERS, 4 * STEPS),
    "four_sample": Setting(4, AuditMode.SAMPLE, IDLE_VERIFIERS),
    "four_full": Setting(4, AuditMode.FULL, IDLE_VERIFIERS),
    "four_full_checking_each_other": Setting(4, AuditMode.FULL),
}


def begin(pool, costs):
    seeds = dict.fromkeys(SAME_TOKENS.values(), SEEDS[4])
    for trainers, count in reversed(SEEDS.items()):
        seeds |= {Setting(trainers, audit): count for audit in AuditMode}
        seeds |= {Setting(trainers, audit, 1): 1 for audit in (AuditMode.FULL, AuditMode.SAMPLE)}
    running = {
        setting: [pool.submit(simulate, costs, setting, seed) for seed in range(count)]
        for setting, count in seeds.items()
    }

    def results():
        runs = {key: [each.result() for each in futures] for key, futures in running.items()}
        table = [_row(runs, trainers) for trainers in SEEDS]
        (at_16,) = (row["full"]["reduction"] for row in table if row["trainers"] == 16)
        wall_s = {name: round(statistics.fmean(runs[x])) for name, x in SAME_TOKENS.items()}
        simulated = {"costs": asdict(costs), "rounds": table, "same_tokens_s": wall_s}
        return {"latency_reduction_16": at_16, "simulated": simulated}

    return results


def _row(runs, trainers):
    unaudited_s = statistics.fmean(runs[Setting(trainers, AuditMode.NONE)])
    row = {"trainers": trainers, "unaudited_s": round(unaudited_s)}
    for audit in (AuditMode.FULL, AuditMode.SAMPLE):
        parallel, (central_s,) = runs[Setting(trainers, audit)], runs[Setting(trainers, audit, 1)]
        row[audit] = {
            "parallel_s": round(statistics.fmean(parallel)),
            "slowest_parallel_s": round(max(parallel)),
            "central_s": round(central_s),
            "reduction": round(1 - statistics.fmean(parallel) / central_s, 3),
        }
    return row
