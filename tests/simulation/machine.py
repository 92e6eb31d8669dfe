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
from tests.simulation.life import Killed, Life
from tests.simulation.network import SimulatedNetwork
from tests.simulation.worker import SimulatedWorker

_RESTART_S = 2.0
_USER_RETRY_S = 3.0
logger = logging.getLogger(__name__)


class Machine:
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
        self.life = self.peer = self.services = None
        self._up_at = 0.0
        self._remains = self.home.path.with_suffix(".remains")
        self.home.path.mkdir()

    async def run(self):
        while True:
            self.starts += 1
            self.world.note(self.name, "starts")
            try:
                async with trio.open_nursery() as nursery:
                    self.life = Life(self, nursery)
                    self.life.start(self._be_a_node)
            except* Killed:
                pass
            except* Exception as errors:
                # One that cannot start exits with a message, and its supervisor tries again.
                if self.services is None and errors.split(LocalError)[1] is None:
                    self.world.note(self.name, "cannot start")
                elif not self.life.is_dead:
                    logger.exception("%s died.", self.name)
            self.life.end()
            self.peer = self.services = None
            if self._remains.exists():
                shutil.rmtree(self.home.path)
                self._remains.rename(self.home.path)
            await trio.sleep(_RESTART_S)
            await trio.sleep_until(self._up_at)

    def kill(self, down_s):
        """The home is copied as it lies, so whatever the code tidies while it unwinds is undone."""
        self._up_at = max(self._up_at, trio.current_time() + down_s)
        if not self.life.is_dead:
            self.life.end()
            self.world.outside(shutil.copytree, self.home.path, self._remains)

    def before_effect(self, kind, what):
        self.effects.append(what)
        self.world.note(self.name, f"#{len(self.effects)} {kind}: {what}")
        self.world.strike_at(self, "before", len(self.effects))
        return len(self.effects)

    def after_effect(self, number):
        self.world.strike_at(self, "after", number)

    async def _be_a_node(self):
        """As `node.runtime` does, less libp2p and the HTTP API."""
        world, keys, home, life = self.world, self.keys, self.home, self.life
        roles = {"trainer": self.plan.trainer, "verifier": self.plan.verifier}
        config = NodeConfig(home.path, models=(str(world.workshop.model),), threads=1, **roles)
        with closing(Database(home.database_file)) as database:
            chain = await open_chain(world.network_file, keys, database)
            network = SimulatedNetwork(life)
            peer = NodeParts(keys, world.network_file, network, chain, home, database)
            async with background_tasks(chain.follow) as nursery:
                await retry_forever(chain.wait_for_sent)
                await retry_forever(lambda: fund_and_register(chain, world.network_file, keys))
                worker = partial(SimulatedWorker, world.workshop)
                services = Services(peer, config, self.plan.classes, ModelCache(config), worker)
                self.peer, self.services = peer, services
                nursery.start_soon(services.run)
                nursery.start_soon(self._submit_jobs)
                await retry_forever(services.seats.take)
                await retry_forever(services.seats.reclaim_forever)

    async def _submit_jobs(self):
        if self.plan.story:
            await self.plan.story(self)
        elif self.plan.jobs:
            await self.submit(self.plan.jobs)

    async def submit(self, count=1, **settings):
        """Until so many jobs have started: a user who tries again whenever a submission fails."""
        requester = self.services.requester
        while len(started_jobs(requester)) < count:
            if self.world.is_staffed(self.peer.chain.state):
                try:
                    requester.start(await requester.quote(replace(self.world.request, **settings)))
                except (PeertuneError, OSError) as error:
                    logger.warning("The submission failed: %s", error)
            await trio.sleep(_USER_RETRY_S)
        return started_jobs(requester)[-1].id


def started_jobs(requester):
    never_started = (JobState.QUOTED, JobState.ABANDONED)
    return [job for job in requester.jobs.all() if job.state not in never_started]
