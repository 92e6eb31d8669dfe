"""A node's machine: it starts the node, kills it, and starts it again on what is left."""

import logging
import shutil
from contextlib import closing
from functools import partial

import trio
from msgspec.structs import replace

from node.chain.follower import open_chain
from node.chain.reconcile import retry_forever
from node.common.concurrency import background_tasks
from node.common.config import NodeConfig
from node.jobs.records import JobState
from node.peer.model_cache import ModelCache
from node.runtime.joining import fund_and_register
from node.runtime.services import NodeParts, Services
from node.store.database import Database
from node.store.home import Home
from protocol.errors import LocalError, PeertuneError
from protocol.identity import Keys
from tests.simulation.endpoint import Endpoint
from tests.simulation.network import SimulatedNetwork
from tests.simulation.process import Killed, Process
from tests.simulation.worker import SimulatedWorker

_RESTART_S = 2.0
_USER_RETRY_S = 3.0
logger = logging.getLogger(__name__)


class Machine:
    """One node's host, whose home and endpoint outlast each of its processes."""

    def __init__(self, world, plan):
        self.world, self.plan, self.name = world, plan, plan.name
        self.keys = Keys(plan.name.encode())
        self.home = Home(world.folder / plan.name)
        chance = world.chance("endpoint", plan.name)
        self.endpoint = Endpoint(world.chain, chance, plan.lag_blocks, plan.lost_replies)
        self.side = 0  # Of a partition.
        self.is_disk_full = False
        self.effects = []
        self.starts = 0
        self.process = self.peer = self.services = None
        self._up_at = 0.0
        self._home_at_kill = self.home.path.with_suffix(".remains")
        self.home.path.mkdir()

    async def run(self):
        while True:
            self.starts += 1
            self.world.note(self.name, "starts")
            try:
                async with trio.open_nursery() as nursery:
                    self.process = Process(self, nursery)
                    self.process.start(self._run_node)
            except* Killed:
                pass
            except* Exception as errors:
                # One that cannot start exits with a message, and its supervisor tries again.
                if self.services is None and errors.split(LocalError)[1] is None:
                    self.world.note(self.name, "cannot start")
                elif not self.process.is_dead:
                    logger.exception("%s died.", self.name)
            self.process.end()
            self.peer = self.services = None
            if self._home_at_kill.exists():
                shutil.rmtree(self.home.path)
                self._home_at_kill.rename(self.home.path)
            await trio.sleep(_RESTART_S)
            await trio.sleep_until(self._up_at)

    def kill(self, down_s):
        """The home is copied as it lies, so whatever the code tidies while it unwinds is undone."""
        self._up_at = max(self._up_at, trio.current_time() + down_s)
        if not self.process.is_dead:
            self.process.end()
            self.world.outside(shutil.copytree, self.home.path, self._home_at_kill)

    def before_effect(self, kind, what):
        self.effects.append(what)
        self.world.note(self.name, f"#{len(self.effects)} {kind}: {what}")
        self.world.inject_at(self, "before", len(self.effects))
        return len(self.effects)

    def after_effect(self, number):
        self.world.inject_at(self, "after", number)

    async def _run_node(self):
        """As `node.runtime` does, less libp2p and the HTTP API."""
        world, keys, home, process = self.world, self.keys, self.home, self.process
        roles = {"trainer": self.plan.trainer, "verifier": self.plan.verifier}
        roles["exact"] = self.plan.exact
        config = NodeConfig(home.path, models=(str(world.dispatcher.model),), threads=1, **roles)
        with closing(Database(home.database_file)) as database:
            chain = await open_chain(world.network_file, keys, database)
            network = SimulatedNetwork(process)
            peer = NodeParts(keys, world.network_file, network, chain, home, database)
            async with background_tasks(chain.follow) as nursery:
                await retry_forever(chain.wait_for_sent)
                await retry_forever(lambda: fund_and_register(chain, world.network_file, keys))
                worker = partial(SimulatedWorker, world.dispatcher)
                services = Services(peer, config, self.plan.classes, ModelCache(config), worker)
                self.peer, self.services = peer, services
                nursery.start_soon(services.run)
                nursery.start_soon(self._submit_jobs)
                await retry_forever(services.seats.take)
                await retry_forever(services.seats.maintain_forever)

    async def _submit_jobs(self):
        if self.plan.scenario:
            await self.plan.scenario(self)
        elif self.plan.jobs:
            await self.submit(self.plan.jobs)

    async def submit(self, count=1, **settings):
        """Until so many jobs have started: a user who tries again whenever a submission fails."""
        requester = self.services.requester
        while len(started_jobs(requester)) < count:
            if self.world.has_enough_nodes(self.peer.chain.state):
                try:
                    requester.start(await requester.quote(replace(self.world.request, **settings)))
                except (PeertuneError, OSError) as error:
                    logger.warning("The submission failed: %s", error)
            await trio.sleep(_USER_RETRY_S)
        return started_jobs(requester)[-1].id


def started_jobs(requester):
    never_started = (JobState.QUOTED, JobState.ABANDONED)
    return [job for job in requester.jobs.all() if job.state not in never_started]
