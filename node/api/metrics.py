"""The node's figures, for Prometheus. They must still come when the chain is down."""

import math
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import trio
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from contracts.rpc import ChainError
from node.chain.interface import Chain
from node.common.summaries import role_in
from node.net.interface import Network
from node.store.database import Database
from node.store.home import Home
from node.wallet.stakes import Stakes
from protocol.jsonform import to_json
from protocol.money import COIN

_ROLES = ("requester", "trainer", "verifier")
_BALANCE_TIMEOUT_S = 3
_BALANCE_EVERY_S = 10


class MetricsRoute:
    """The route /metrics, and the Prometheus collector behind it."""

    def __init__(
        self, address: str, network: Network, chain: Chain, home: Home, database: Database
    ) -> None:
        self._address = address
        self._network = network
        self._chain = chain
        self._home = home
        self._stakes = Stakes(chain, database, address)
        self._process = ProcessCollector(registry=None)
        self._balance_wei: int | None = None
        self._balance_lock = trio.Lock()
        self._balance_expires = -math.inf

    def table(self) -> list[Route]:
        return [Route("/metrics", self._scrape)]

    async def _scrape(self, _request: Request) -> Response:
        # Anyone on this machine may ask, and must not use up the threads that votes need.
        async with self._balance_lock:
            if trio.current_time() >= self._balance_expires:
                self._balance_expires, self._balance_wei = (
                    trio.current_time() + _BALANCE_EVERY_S,
                    None,
                )
                with trio.move_on_after(_BALANCE_TIMEOUT_S), suppress(ChainError):
                    self._balance_wei = await self._chain.balance_wei()
        return Response(generate_latest(self), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def collect(self) -> Iterator[Metric]:
        state = self._chain.state
        stakes = state.stakes(self._address).values()
        seats = Counter(map(self._stakes.is_exact, self._stakes.held()))
        gauges = {
            "peers": ("Connected peers.", len(set(self._network.connected_peers()))),
            "chain_up": ("Whether the chain answered.", self._balance_wei is not None),
            "chain_block": ("The newest block seen.", state.head.block),
            "chain_lag_seconds": ("That block's age.", time.time() - state.head.time),
            "seats": ("Active stakes, for training and in ordinary pools.", seats[False]),
            "exact_seats": ("Active stakes in exact pools.", seats[True]),
            "staked_coins": (
                "Locked in stakes, active or not.",
                sum(x.amount_wei for x in stakes) / COIN,
            ),
            "withdrawable_coins": (
                "Owed to the node, and not yet collected.",
                state.owed_wei(self._address) / COIN,
            ),
            "disk_free_bytes": ("On the home's disk.", shutil.disk_usage(self._home.path).free),
        }
        if self._balance_wei is not None:
            gauges["balance_coins"] = (
                "Ready to spend on jobs, bonds and fees.",
                self._balance_wei / COIN,
            )
        for name, (meaning, value) in gauges.items():
            yield GaugeMetricFamily(f"peertune_{name}", meaning, float(value))
        yield from self._tasks()
        yield from self._process.collect()

    def _tasks(self) -> Iterator[Metric]:
        address = self._address
        counts: Counter[tuple[str, str | None]] = Counter()
        net_wei: Counter[str] = Counter()
        for task in self._chain.state.tasks.values():
            if (role := role_in(task, address)) in _ROLES:
                counts[role, to_json(task.outcome)] += 1
                net_wei[role] += 0 if task.outcome is None else task.net_wei(address)
        running = GaugeMetricFamily("peertune_open_tasks", "Not yet settled.", labels=["role"])
        net = GaugeMetricFamily("peertune_net_coins", "Gained in settled tasks.", labels=["role"])
        for role in _ROLES:
            running.add_metric([role], counts[role, None])
            net.add_metric([role], net_wei[role] / COIN)
        settled = CounterMetricFamily("peertune_tasks", "Settled.", labels=["role", "outcome"])
        for (role, outcome), count in counts.items():
            if outcome is not None:
                settled.add_metric([role, outcome], count)
        yield from (running, net, settled)
