"""The node's own routes, under /api/v1. All speak JSON, and an error is {"error": message}."""

from collections.abc import Callable
from typing import Any, TypeVar

import trio
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from bootstrap.network_file import NetworkFile
from node.api.body_limit import LIMIT_BODY
from node.chain.interface import Chain, contracts_of
from node.client.http import PREFIX
from node.common.concurrency import in_thread
from node.common.summaries import Json, amount
from node.dashboard.page import page_routes
from node.jobs.events import PACE_EVENTS, progress_of
from node.jobs.job_summary import summarise_job
from node.jobs.records import Job, JobState
from node.jobs.request import JobRequest, with_new_defaults
from node.jobs.rounds import history_of
from node.net.interface import Network
from node.net.peer_id import peer_id
from node.peer.lookup import find_peer
from node.reputation.report import explain_peer, list_peers
from node.results.verify import verify_folder
from node.roles.requester.job_runner import Requester
from node.store.home import Home
from node.wallet.account import Wallet, WalletRequest
from protocol.bounded_json import parse_json
from protocol.codec import Record
from protocol.errors import UserError
from protocol.identity import Keys
from protocol.jsonform import from_json, to_json
from protocol.receipt import ReceiptError
from protocol.reputation import Reputation
from protocol.rules import TRAINERS

LONG_POLL_S = 10
R = TypeVar("R", bound=Record)


class NodeRoutes:
    """The handlers that commands and the dashboard call, for jobs, peers and the wallet."""

    def __init__(
        self,
        *,
        keys: Keys,
        network_file: NetworkFile,
        network: Network,
        chain: Chain,
        home: Home,
        requester: Requester,
        wallet: Wallet,
        view: Callable[[], Reputation],
        roles: list[str],
    ) -> None:
        self._keys = keys
        self._network_file = network_file
        self._network = network
        self._chain = chain
        self._home = home
        self._wallet = wallet
        self._view = view
        self._requester = requester
        self._store = requester.jobs
        self._roles = roles

    def table(self) -> list[Route]:
        return [
            *page_routes(),
            Route(f"{PREFIX}/node", self._node),
            Route(f"{PREFIX}/peers", self._peers),
            Route(f"{PREFIX}/jobs", self._jobs),
            Route(f"{PREFIX}/jobs", self._quote, methods=["POST"], middleware=LIMIT_BODY),
            Route(f"{PREFIX}/jobs/{{job}}", self._job),
            Route(f"{PREFIX}/jobs/{{job}}/lines", self._lines),
            Route(f"{PREFIX}/jobs/{{job}}/receipt", self._receipt),
            Route(
                f"{PREFIX}/jobs/{{job}}/checkpoints/{{number}}", self._checkpoint, methods=["POST"]
            ),
            Route(f"{PREFIX}/jobs/{{job}}/start", self._start, methods=["POST"]),
            Route(f"{PREFIX}/jobs/{{job}}/cancel", self._cancel, methods=["POST"]),
            Route(f"{PREFIX}/jobs/{{job}}/try", self._sample, methods=["POST"]),
            Route(f"{PREFIX}/reputation", self._reputation),
            Route(f"{PREFIX}/wallet", self._wallet_summary),
            Route(
                f"{PREFIX}/wallet/{{action}}",
                self._wallet_action,
                methods=["POST"],
                middleware=LIMIT_BODY,
            ),
        ]

    async def _node(self, _request: Request) -> JSONResponse:
        return JSONResponse(
            {
                "address": self._keys.address,
                "peer_id": peer_id(self._keys.peer_key),
                "multiaddrs": self._network.addresses(),
                "roles": self._roles,
                "market_version": self._network_file.version,
                "network": to_json(self._network_file.id),
                "peers": len(self._network.connected_peers()),
                "block": self._chain.state.head.block,
                **amount("balance", await self._chain.balance_wei()),
            }
        )

    async def _peers(self, _request: Request) -> JSONResponse:
        network = self._network
        keys, reach = sorted(set(network.connected_peers())), network.reachability()
        return JSONResponse(
            {
                "peers": [self._connected(key) | {"relayed": key in reach.relayed} for key in keys],
                "multiaddrs": network.addresses(),
                "dialable": reach.dialable,
                "dialled_at": reach.dialled_at,
                "relays": list(map(peer_id, reach.relays)),
            }
        )

    def _connected(self, peer_key: bytes) -> Json:
        """Describe a connected peer. Its roles are those that it has staked for, not claimed."""
        state = self._chain.state
        address = state.addresses.get(peer_key)
        stakes = state.stakes(address) if address else {}
        seats = (pool for pool, stake in stakes.items() if stake.free_at is None)
        return {
            "peer_id": peer_id(peer_key),
            "address": address,
            "roles": sorted({"trainer" if pool == TRAINERS else "verifier" for pool in seats}),
            **amount("staked", sum(stake.amount_wei for stake in stakes.values())),
        }

    async def _jobs(self, _request: Request) -> JSONResponse:
        started = [job for job in self._store.all() if job.state != JobState.QUOTED]
        return JSONResponse({"jobs": [self._summary(job) for job in started]})

    async def _quote(self, request: Request) -> JSONResponse:
        asked = await _read(request, JobRequest, with_new_defaults)
        return JSONResponse(self._summary(await self._requester.quote(asked)))

    async def _job(self, request: Request) -> JSONResponse:
        return JSONResponse(self._summary(self._find(request)))

    async def _lines(self, request: Request) -> JSONResponse:
        """List the job's events from number `start` on, waiting a while if there is none yet."""
        job, start = self._find(request), request.query_params.get("start", "0")
        if not (start.isascii() and start.isdigit() and len(start) <= 9):
            raise UserError("start should be a line number.")
        with trio.move_on_after(LONG_POLL_S):
            while not (self._store.events(job.id, int(start)) or _has_ended(self._find(request))):
                await self._store.changed(job.id)
        lines = to_json(self._store.events(job.id, int(start)))
        return JSONResponse({"lines": lines, "ended": _has_ended(self._find(request))})

    async def _receipt(self, request: Request) -> JSONResponse:
        """Verify the job's result folder, as `peertune verify` would."""
        job = self._find(request)
        if job.state != JobState.FINISHED:
            raise UserError(f"Job {job.id} has no receipt: it is {job.state}.")
        folder, home = self._requester.results.folder(job), self._home
        try:
            found = await in_thread(lambda: verify_folder(folder, home, None, offline=False))
        except ReceiptError as error:
            found = {"valid": False, "fault": str(error)}
        return JSONResponse(found)

    async def _checkpoint(self, request: Request) -> JSONResponse:
        """Write a checkpoint's folder in the home, if it is not there yet, and say where."""
        job, text = self._find(request), request.path_params["number"]
        if text != "latest" and not (text.isascii() and text.isdigit() and len(text) <= 9):
            raise UserError('A checkpoint is named by its number, or as "latest".')
        number = len(job.rounds) if text == "latest" else int(text)
        folder = await self._requester.results.checkpoint(job, number)
        step = history_of(job, self._chain.state).steps_after(number - 1)
        found = {"job": job.id, "checkpoint": number, "step": step, "verdict": "accepted"}
        return JSONResponse(found | {"result": str(folder)})

    async def _start(self, request: Request) -> JSONResponse:
        return JSONResponse(self._summary(self._requester.start(self._find(request))))

    async def _cancel(self, request: Request) -> JSONResponse:
        return JSONResponse(self._summary(self._requester.cancel(self._find(request))))

    async def _sample(self, request: Request) -> JSONResponse:
        return JSONResponse(to_json(await self._requester.final_eval.sample(self._find(request))))

    async def _reputation(self, request: Request) -> JSONResponse:
        state, name = self._chain.state, request.query_params.get("peer")
        if name is None:
            return JSONResponse(list_peers(self._view(), state))
        return JSONResponse(explain_peer(self._view(), state, find_peer(state, name)))

    async def _wallet_summary(self, _request: Request) -> JSONResponse:
        return JSONResponse(await self._wallet.summary())

    async def _wallet_action(self, request: Request) -> JSONResponse:
        asked = await _read(request, WalletRequest)
        return JSONResponse(await self._wallet.perform(request.path_params["action"], asked))

    def _find(self, request: Request) -> Job:
        return self._store.find(request.path_params["job"])

    def _summary(self, job: Job) -> Json:
        folder = self._requester.results.folder(job)
        history, tariff = history_of(job, self._chain.state), self._network_file.tariff
        choices = [x for part in history.tasks for x in self._store.choices(job.id, part.state)]
        votes = self._requester.votes.of
        rules = contracts_of(self._chain, job.spec.version).rules
        summary = summarise_job(job, history, choices, votes, tariff, rules)
        if summary["phase"] is not None:
            lines = self._store.latest_events(job.id, PACE_EVENTS)
            summary["progress"] = progress_of(lines, summary["steps"], history.steps_done)
        result = str(folder) if job.state == JobState.FINISHED else None
        return summary | {"created_at": job.created_at, "result": result}


async def _read(
    request: Request, kind: type[R], complete: Callable[[Any], Any] = lambda given: given
) -> R:
    body = await request.body()
    try:
        return from_json(complete(parse_json(body or b"{}")), kind)
    except ValueError as error:
        raise UserError(f"The settings are not valid: {error}.") from error


def _has_ended(job: Job) -> bool:
    return job.state in (JobState.FINISHED, JobState.ABANDONED)
