"""A simulated network that a test drives through the command line, as it would a real one.

The simulation runs in a greenlet of its own, so virtual time passes only while the test waits for
a condition or for a node's answer.
"""

import json
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import greenlet
import httpx
import outcome
import trio

from contracts.binding import decode_event
from node.api import server
from node.api.routes import NodeRoutes
from node.chain import follower, reader
from node.wallet.account import Wallet
from tests.adversaries.conduct import set_conduct
from tests.adversaries.roles import SCRIPTED_ROLES
from tests.adversaries.trainings import scripted_training
from tests.driver import NetworkDriver
from tests.simulation import invariants
from tests.simulation.cases import Case, NodePlan
from tests.simulation.chain import BLOCK_S
from tests.simulation.endpoint import URL, Endpoint
from tests.simulation.process import current_process
from tests.simulation.worker import SharedDispatcher
from tests.simulation.world import World
from tests.workbench import InlineLogWriter

VERIFIERS = 7
_POLL_S = 0.25
_START_S = 1
_TIME_LIMIT_S = 6000


class ScriptedDispatcher(SharedDispatcher):
    """Worker code whose training is the one that the network's conduct names."""

    def training_loop(self, *arguments):
        training = scripted_training(*arguments)
        training.log_writer = InlineLogWriter
        return training


class _SteppedWorld(World):
    """A world that runs only while it carries out an action for its parent greenlet."""

    async def _run_until_settled(self):
        result = None
        while action := greenlet.getcurrent().parent.switch(result):
            result = await outcome.acapture(self._perform, action)
        self.faults_found += invariants.money(self)

    async def _perform(self, action):
        with trio.fail_at(_TIME_LIMIT_S):
            return await action()


class SimulatedDevnet(NetworkDriver):
    """The real roles, contracts, routes and commands, on simulated links and a virtual clock."""

    def __init__(self, world, loop, examples):
        verifiers = sum(plan.verifier for plan in world.case.plans)
        super().__init__(
            world.folder, world.case.rules, world.dispatcher.model, examples, verifiers
        )
        self._world = world
        self._loop = loop

    def state(self):
        return self._world.chain.state

    def wait_until(self, condition):
        while not (value := condition()):
            self._perform(partial(trio.sleep, _POLL_S))
        return value

    def restart(self, address, **changes):
        """Kill a node, and have it start again, honest and with these changes to its plan."""
        machine = self._world.machines[self._world.name_of(address)]

        async def kill():
            machine.kill(0)

        self._perform(kill)
        machine.plan = replace(machine.plan, **changes)
        set_conduct(self.folder)

    def sleep(self, seconds, *names):
        """Stop these nodes, or else all of them, while the chain goes on."""
        machines = [self._world.machines[name] for name in names or self._world.machines]
        starts = [machine.starts for machine in machines]

        async def kill():
            for machine in machines:
                machine.kill(seconds)

        self._perform(kill)
        pairs = list(zip(machines, starts, strict=True))
        self.wait_until(lambda: all(x.starts > n and x.services for x, n in pairs))
        self._perform(partial(trio.sleep, _START_S))

    def name_of(self, address):
        return self._world.name_of(address)

    def gas_wei(self, address):
        mined = self._world.chain.mined.values()
        return sum(x.gas * x.gas_price_wei for x in mined if x.sender == address)

    def accounts(self):
        """Once the chain is quiet, give all that each node owns, and the gas that it has paid."""
        chain, state = self._world.chain, self.state
        self.wait_until(lambda: chain.is_idle() and not state().open_tasks)

        def owned_wei(address):
            staked_wei = sum(stake.amount_wei for stake in state().stakes(address).values())
            return chain.balance_wei(address) + state().owed_wei(address) + staked_wei

        addresses = (machine.keys.address for machine in self._world.machines.values())
        return {address: (owned_wei(address), self.gas_wei(address)) for address in addresses}

    def joins(self, address):
        """Count, for each pool, the times that an account has taken a seat in it."""
        events = map(decode_event, self._world.chain.logs)
        joined = (event.fields for event in events if event.name == "Joined")
        return Counter(each["pool"] for each in joined if each["holder"] == address)

    def write_network_file(self):
        """Give the requester's home the file through which `ledger` finds the chain."""
        (self.home / "network.toml").write_text(self._world.network_file.to_toml())

    def verify(self, job, folder, status=0):
        """Download the job's result, and check it against the chain."""
        self.ask("download", job["job"], "--out", folder)
        return self.ask("verify", folder, "--rpc", URL, status=status)

    def request(self, apps, method, url, *, content, headers, **_options):
        """Stand in for `httpx.request`. The node that `url` names answers in its own process."""
        process, app = apps[httpx.URL(url).port]
        replies, replied = [], trio.Event()

        async def answer():
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
                send = partial(client.request, method, url, content=content, headers=headers)
                replies.append(await outcome.acapture(send))
            replied.set()

        async def ask():
            process.start(answer)
            await replied.wait()

        self._perform(ask)
        return replies[0].unwrap()

    def _perform(self, action):
        return self._loop.switch(action).unwrap()


@contextmanager
def simulated_devnet(
    dispatcher, examples, trainers=("trainer",), changes=None, verifiers=VERIFIERS, **case
):
    """Yield a `SimulatedDevnet`. It fails if a node logs an error, or the money does not add up.

    `changes` holds, by a node's name, the fields of its plan that differ.
    """
    plan = partial(NodePlan, classes=SCRIPTED_ROLES, scenario=_serve_api)
    plans = (
        plan("requester"),
        *(plan(name, trainer=True) for name in trainers),
        *(plan(f"verifier-{number + 1}", verifier=True) for number in range(verifiers)),
    )
    plans = tuple(replace(each, **(changes or {}).get(each.name, {})) for each in plans)
    trace, apps = [], []
    world = _SteppedWorld(
        Case("devnet", case.pop("seed", 0), plans, **case), dispatcher, trace.append
    )
    loop = greenlet.greenlet(world.run)

    async def serve_in_memory(app, _config, task_status):
        apps.append((current_process.get(), app))
        # A real client refuses the scheme, so no request can leave the process.
        task_status.started([f"simulated://127.0.0.1:{len(apps) - 1}"])

    with ExitStack() as stack:
        stack.push(
            lambda failed, *_: print(*trace, sep="\n") if failed or world.faults_found else None
        )
        stack.enter_context(patch.object(server, "serve", serve_in_memory))
        # Most of the work is nodes asking for the next block, and once for each is enough here.
        stack.enter_context(patch.object(follower, "POLL_S", BLOCK_S))
        loop.switch()
        stack.callback(loop.switch, None)
        network = SimulatedDevnet(world, loop, examples)
        stack.enter_context(patch.object(httpx, "request", partial(network.request, apps)))
        stack.enter_context(patch.object(reader, "connect", _connecting(world, reader.connect)))
        network.wait_until(lambda: len(apps) == len(plans))
        yield network
    assert not world.faults_found


def _connecting(world, connect):
    """Give commands, which run in no node's process, an endpoint of the simulated chain too."""
    return lambda url: connect(url) if current_process.get() else Endpoint(world.chain, None)


async def _serve_api(machine):
    peer, services = machine.peer, machine.services
    wallet = Wallet(peer.chain, peer.database, peer.keys.address, services.seats)
    routes = NodeRoutes(
        keys=peer.keys,
        network_file=peer.network_file,
        network=peer.network,
        chain=peer.chain,
        home=peer.home,
        requester=services.requester,
        wallet=wallet,
        view=services.attestations.view,
        roles=list(services.roles),
    )
    async with trio.open_nursery() as nursery:
        url = await server.start_api(routes, machine.home, nursery)
    machine.home.runtime_file.write_text(json.dumps({"api_url": url}))
