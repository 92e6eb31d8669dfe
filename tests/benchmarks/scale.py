"""What one task and one identity cost a node and the chain, for docs/measurements.md."""

import gc
import json
import random
import tempfile
import time
import tracemalloc
from collections import Counter
from contextlib import closing
from dataclasses import replace as with_fields
from pathlib import Path

import eth_abi
import psutil
import requests
import trio
from msgspec.structs import replace

from bootstrap.chain.evm import MAX_CALL_GAS, UnsignedCall
from bootstrap.chain.folder import open_store
from contracts.binding import decode_event
from node.chain.state import ChainState
from node.reputation.archive import AttestationStore
from node.store.database import Database, SyncPoint
from protocol.attestations import Conduct, Evidence, attestations_due
from protocol.identity import Keys
from protocol.ledger import Phase
from protocol.messages import seal
from protocol.reputation import MAX_KEPT, Reputation
from tests.benchmarks.common import finish, say
from tests.chains import embedded_chain_process
from tests.contracts.ballots import ACCEPT
from tests.contracts.job import Job
from tests.contracts.network import Network
from tests.contracts.test_gas import InProcessChain
from tests.simulation.cases import Case, NodePlan
from tests.simulation.runs import open_dispatcher, require_fixed_hashing
from tests.simulation.world import World

COPIES = 1000
OPEN_TASKS = 5000
REQUESTERS, TRAINERS = 5000, 2500
_IDLE_S = 120


class _Watched(World):
    """After its one job, the network idles, and then one node is shown many open tasks."""

    async def _run_until_settled(self):
        await super()._run_until_settled()
        self.sent, self.sent_bytes = self.links.sent.copy(), self.links.sent_bytes.copy()
        machine = self.machines["trainer"]
        before = machine.endpoint.requests.copy()
        quiet_s = await _cpu_s_while_waiting()
        self.polls = machine.endpoint.requests - before
        state = machine.peer.chain.state
        (done,) = state.tasks.values()
        others = {"trainer": "0x" + "33" * 20, "outcome": None, "checks": ()}
        for number in range(OPEN_TASKS):
            task = replace(done, id=number.to_bytes(32), phase=Phase.TRAINING, **others)
            state.tasks[task.id] = state.open_tasks[task.id] = task
        self.s_per_open_task = (await _cpu_s_while_waiting() - quiet_s) / _IDLE_S / OPEN_TASKS


async def _cpu_s_while_waiting():
    started = time.process_time()
    await trio.sleep(_IDLE_S)
    return time.process_time() - started


def _cpu_s(function):
    started = time.process_time()
    function()
    return time.process_time() - started


def _one_job():
    plans = [NodePlan("requester", jobs=1), NodePlan("trainer", trainer=True, verifier=True)]
    plans += [NodePlan(f"verifier-{number}", verifier=True) for number in range(3)]
    with open_dispatcher() as dispatcher:
        world = _Watched(Case("scale", 0, tuple(plans)), dispatcher).run()
    assert not world.faults_found, world.faults_found
    gc.collect()
    gc.freeze()  # A node has no torch for the collector to walk.
    return world


def _kept(logs, folder, network_id):
    """The cost of these events to a home that has them all, and to its start."""
    path = Path(tempfile.mkdtemp(dir=folder)) / "state.sqlite"
    logs = [with_fields(log, block=at // 10, index=at % 10) for at, log in enumerate(logs)]
    with closing(Database(path)) as database:
        database.add_logs(logs, SyncPoint(logs[-1].block, bytes(32)))

    def replay():
        state = ChainState(network_id)
        with closing(Database(path)) as database:
            for log in database.logs():
                state.apply(decode_event(log))
        return state

    seconds = _cpu_s(replay)
    tracemalloc.start()
    state = replay()
    memory_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert COPIES in (len(state.tasks), len(state.identities))
    return {
        "events": len(logs) // COPIES,
        "sqlite_bytes": path.stat().st_size // COPIES,
        "memory_bytes": memory_bytes // COPIES,
        "replay_ms": round(1e3 * seconds / COPIES, 2),
    }


def _task_copies(world, mined):
    (task,) = world.chain.state.tasks
    for number in range(COPIES):
        for log in (log for transaction in mined for log in transaction.logs):
            yield with_fields(log, topics=log.topics.replace(task, number.to_bytes(32)))


def _identity_copies(world, mined, everyone):
    old = bytes.fromhex(mined[0].sender[2:])
    registered, joined = (transaction.logs[0] for transaction in mined)
    for keys in everyone:
        new, proof = bytes.fromhex(keys.address[2:]), keys.identity(world.network_file.id).proof
        data = eth_abi.encode(["bytes32", "bytes"], [keys.peer_key, proof])
        yield with_fields(registered, topics=registered.topics.replace(old, new), data=data)
        yield with_fields(joined, topics=joined.topics.replace(old, new))


def _attestations(world, everyone, folder):
    network_id, (done,) = world.network_file.id, world.chain.state.tasks.values()
    state, sealed = ChainState(network_id), []
    for number, keys in enumerate(everyone):
        terms = replace(done.terms, requester=keys.address)
        task = state.tasks[number.to_bytes(32)] = replace(done, id=number.to_bytes(32), terms=terms)
        state.addresses[keys.peer_key] = keys.address
        sealed += [seal(each, keys, network_id) for each in attestations_due(task, keys.address, 1)]
    path = folder / "attestations.sqlite"
    with closing(Database(path)) as database:
        archive = AttestationStore(database, state, network_id, Reputation(""))
        take_s = _cpu_s(lambda: list(map(archive.take, sealed)))
        assert len(archive.reputation) == COPIES
        load_s = _cpu_s(lambda: AttestationStore(database, state, network_id, Reputation("")))
        tracemalloc.start()
        archive = AttestationStore(database, state, network_id, Reputation(""))
        memory_bytes = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    return {
        "sqlite_bytes": path.stat().st_size // COPIES,
        "memory_bytes": memory_bytes // COPIES,
        "take_ms": round(1e3 * take_s / COPIES, 2),
        "replay_ms": round(1e3 * load_s / COPIES, 2),
    }


def _trust():
    """With a full archive, in a market where anyone is as likely to hire anyone."""
    chance, view = random.Random(0), Reputation("requester 0", ["requester 1"])
    trainers = [f"trainer {number}" for number in range(TRAINERS)]

    def attest(number):
        requester, trainer = f"requester {number % REQUESTERS}", chance.choice(trainers)
        facts = number.to_bytes(32), 0, Conduct.DELIVERED, 0
        view.add(Evidence(requester, trainer, *facts, True, 10**18, 1e9))
        view.add(Evidence(trainer, requester, *facts, False, 10**18))

    def score_all():
        return [view.score(trainer) for trainer in trainers]

    for number in range(MAX_KEPT // 2 - 1):
        attest(number)
    score_all()
    attest(MAX_KEPT // 2)
    return {"kept": len(view), "all_scores_after_news_ms": round(1e3 * _cpu_s(score_all))}


class _TimedChain(InProcessChain):
    """The estimate and the block that each transaction costs, less its signing."""

    cpu_s = 0.0

    def include(self, transactions):
        started = time.process_time()
        for each in transactions:
            call = UnsignedCall(each.sender, each.to, each.value, each.data, MAX_CALL_GAS)
            self._chain.evm.estimate_gas(call, self._chain.next_header())
        outcomes = super().include(transactions)
        self.cpu_s += time.process_time() - started
        return outcomes


def _embedded_task_ms(folder, tasks=10):
    with open_store(folder) as store:
        net = Network(_TimedChain(folder, store), seats=7)
        net.chain.cpu_s = 0.0
        for _ in range(tasks):
            job = Job(net).train().vote(ACCEPT, ACCEPT, ACCEPT)
            job.waive(net.trainer).waive(net.requester)
            for payee in (net.requester, net.trainer, *job.holders):
                net.send(payee, net.calls.withdraw())
        return round(1e3 * net.chain.cpu_s / tasks)


def _embedded_polls(folder, count=2000):
    asked = {
        "get_block": ("eth_getBlockByNumber", ["latest", False]),
        "get_logs": ("eth_getLogs", [{"fromBlock": "0x0", "toBlock": "0x0"}]),
    }
    found = {}
    with embedded_chain_process(folder) as (process, url), requests.Session() as session:
        session.trust_env, server = False, psutil.Process(process.pid)
        for name, (method, parameters) in asked.items():
            body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": parameters}
            before_s = sum(server.cpu_times()[:2])
            for _ in range(count):
                reply = session.post(url, json=body, timeout=30).content
            assert "result" in json.loads(reply)
            used_ms = 1e3 * (sum(server.cpu_times()[:2]) - before_s) / count
            found[name] = {"server_ms": round(used_ms, 2), "reply_bytes": len(reply)}
    return found


def main():
    require_fixed_hashing()
    say("Simulating one job.")
    world = _one_job()
    mined, network_id = list(world.chain.mined.values()), world.network_file.id
    of_task = [each for each in mined if each.name not in ("register", "join")]
    of_identity = [x for x in mined if world.name_of(x.sender) == "verifier-0"][:2]
    everyone = [Keys(b"%d" % number) for number in range(COPIES)]
    gas = Counter(task=sum(x.gas for x in of_task), identity=sum(x.gas for x in of_identity))
    say("Timing the stores, trust and the embedded chain.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        identities = _identity_copies(world, of_identity, everyone)
        results = {
            "messages": {
                kind: {"count": count, "bytes_each": world.sent_bytes[kind] // count}
                for kind, count in sorted(world.sent.items())
                if world.sent_bytes[kind]
            },
            "gas": gas,
            "transactions_per_task": len(of_task),
            "task": _kept(_task_copies(world, of_task), folder, network_id),
            "identity": _kept(identities, folder, network_id),
            "attestation": _attestations(world, everyone, folder),
            "trust": _trust(),
            "open_task_us_per_block": round(1e6 * world.s_per_open_task, 2),
            "idle_requests_per_s": {x: round(n / _IDLE_S, 2) for x, n in world.polls.items()},
            "embedded_chain": {
                "task_ms": _embedded_task_ms(folder / "mined"),
                **_embedded_polls(folder / "polled"),
            },
        }
    finish(results)


if __name__ == "__main__":
    main()
