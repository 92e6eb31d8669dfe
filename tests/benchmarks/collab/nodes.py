"""The product's roles on machines of one core, whose work and transfers only take their time."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import trio
from msgspec.structs import replace

from node.chain.interface import wait_for_task
from node.chain.keeper import Keeper
from node.common.config import TrainerLimits
from node.common.files import write_atomically
from node.jobs.store import JobStore
from node.peer.announcements import Announcements
from node.roles.requester.job_runner import Requester
from node.roles.v1.trainer import TrainerV1
from node.roles.v1.verifier import Verifier
from node.runtime.services import NodeParts
from node.store.database import Database
from node.store.home import Home
from node.worker import messages
from protocol.adapter import initial_weights, write_adapter
from protocol.codec import decode
from protocol.grid import Grid
from protocol.hashing import content_hash
from protocol.identity import Keys
from protocol.ledger import Commitment
from protocol.messages import Item, Want
from protocol.opening import max_opening_bytes
from protocol.reputation import Reputation
from protocol.sampling import SAMPLED_BLOCKS
from protocol.task import AuditMode
from protocol.votes import Ballot, Reason, Verdict
from tests.protocol.samples import LAYOUT

_SLICE_S = 4  # Whatever wants the core takes turns at it.
_PASSED = messages.Finding(Ballot(Verdict.ACCEPTED, Reason.PASSED, 10, 2 * 10**6, 10**6, 1, 1), "")
_ADAPTER = write_adapter(LAYOUT, initial_weights(LAYOUT, 0))  # It travels at the real one's size.


class Node:
    def __init__(self, world, name):
        self.world, self.keys = world, Keys(name.encode())
        self.core, self.uplink, self.downlink = (trio.StrictFIFOLock() for _ in range(3))
        self.topics, self.services, self.provider = {}, {}, None
        home = Home(world.folder / name)
        home.path.mkdir()
        chain, database = world.chain.seen_by(self.keys.address), Database(home.database_file)
        self.peer = NodeParts(self.keys, world.network_file, self, chain, home, database)
        world.nodes[self.keys.peer_key] = self

    def start(self, nursery, *, trainer=False, verifier=False):
        peer, model = self.peer, self.world.model
        model_cache = SimpleNamespace(
            obtain=_giving(model), capacity=SimpleNamespace(why_not_train=_no)
        )
        common = {**self._common(), "model_cache": model_cache, "tariff": peer.network_file.tariff}
        listener = None
        if trainer:
            role = _Trainer(**common, worker=_Worker(self), limits=TrainerLimits())
            nursery.start_soon(role.run)
            listener = role.on_announcement
        if verifier:
            peer.database.put(model.pin.id.hex(), model.pin)
            nursery.start_soon(Verifier(**common, worker=_Worker(self), database=peer.database).run)
        nursery.start_soon(Keeper(peer.chain, self.keys.address).run)
        nursery.start_soon(
            Announcements(peer.chain, self, peer.messenger, peer.blob_store, listener).run
        )

    def requester(self):
        view = Reputation(self.keys.address)
        return Requester(
            **self._common(),
            keys=self.keys,
            network_file=self.world.network_file,
            home=self.peer.home,
            jobs=JobStore(self.peer.database),
            worker=_Worker(self),
            reputation=lambda: view,
        )

    def _common(self):
        return {name: getattr(self.peer, name) for name in ("chain", "messenger", "blob_store")}

    async def compute(self, seconds):
        while seconds > 0:
            async with self.core:
                await trio.sleep(min(seconds, _SLICE_S))
            seconds -= _SLICE_S

    # The rest is its `Network`. Messages arrive at once.

    def connected_peers(self):
        return [key for key in self.world.nodes if key != self.keys.peer_key]

    async def subscribe(self, topic, handler):
        self.topics[topic] = handler

    async def publish(self, topic, data):
        for node in self.world.nodes.values():
            if node is not self and topic in node.topics:
                await node.topics[topic](data)

    def serve(self, service, handler):
        self.services[service] = handler

    async def request(self, peer, service, data, *, timeout_s=None):
        await trio.lowlevel.checkpoint()
        return await self.world.nodes[peer].services[service](self.keys.peer_key, data)

    def serve_blobs(self, provider):
        self.provider = provider

    async def fetch(self, peer, name, destination, *, max_bytes, expected_hash=None):
        source, want, spec = self.world.nodes[peer], decode(name, Want), self.world.spec
        path = await source.provider(self.keys.peer_key, name)
        sizes = {Item.OPENING: max_opening_bytes(spec), Item.ADAPTER: 4 * spec.adapter_parameters}
        seconds = sizes.get(want.item, path.stat().st_size) / self.world.costs.bytes_per_s

        async def hold(link):
            async with link:
                await trio.sleep(seconds)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(hold, source.uplink)
            nursery.start_soon(hold, self.downlink)
        shutil.copyfile(path, destination)


class _Trainer(TrainerV1):
    async def open(self, task, spec, group):
        node = self._worker._node
        await wait_for_task(self._chain, task.id, lambda task: task.checks[group].seed)
        costs, checked = node.world.costs, spec.audit.steps / spec.audit.groups
        await node.compute(checked * costs.open_step_s + spec.steps * costs.open_log_s)
        write_atomically(self._blob_store.path(Want(task.id, Item.OPENING, group)), b"")


class _Worker:
    def __init__(self, node):
        self._node, self._turn = node, trio.StrictFIFOLock()

    async def run(self, order, _answer, on_step=None):
        async with self._turn:
            return await self._carry_out(order, on_step)

    async def _carry_out(self, order, on_step):
        world, compute = self._node.world, self._node.compute
        costs, prepared = world.costs, world.prepared
        match order:
            case messages.Prepare():
                write_atomically(Path(order.rows_file), world.rows)
                return replace(
                    prepared, layout=SimpleNamespace(size=prepared.layout.size, hash=LAYOUT.hash)
                )
            case messages.SaveTokenizer():
                return None
            case messages.Train(assignment=given):
                for step in range(given.spec.steps):
                    await compute(costs.train_step_s)
                    on_step(messages.StepDone(step + 1, 1.0, 0))
                write_atomically(Path(given.adapter_file), _ADAPTER)
                return Commitment(bytes(32), content_hash(_ADAPTER), given.spec.steps)
            case messages.CheckForm():
                await compute(costs.check_once_s)
            case messages.CheckWork(assignment=given):
                await compute(
                    _checking_s(costs, given.spec) + costs.held_out_s * (order.group == 0)
                )
            case _:
                await trio.sleep_forever()  # What follows the round is no part of it.
        return _PASSED


def _checking_s(costs, spec):
    audit = spec.audit
    blocks = {AuditMode.FULL: Grid(spec).blocks, AuditMode.SAMPLE: SAMPLED_BLOCKS}.get(
        audit.mode, 0
    )
    return (
        audit.steps * costs.check_step_s + spec.steps * blocks * costs.check_block_s
    ) / audit.groups


def _giving(value):
    async def give(_asked):
        return value

    return give


def _no(*_):
    return None
