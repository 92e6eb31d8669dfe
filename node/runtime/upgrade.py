"""Takes a devnet, or one home, from version 1 of the market to version 2.

Version 2 is a new deployment on the same chain, and its nodes follow the old one too. So nothing
is copied: each step replaces one file, and a run that was killed is finished by the next.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from bootstrap.deploy import deploy_v2
from bootstrap.devnet import ChainOptions, Devnet, DevnetNode, funded_deployer, run_devnet
from bootstrap.network_file import NetworkFile, Predecessor, read_network_file
from contracts.binding import Contracts
from contracts.rpc import RevertedError
from contracts.sender import Sender
from node.chain.follower import empty_state, reader_for
from node.common.files import write_atomically
from node.jobs.records import Job
from node.jobs.store import JobStore
from node.runtime.devnet_plan import plan_nodes
from node.store.database import Database
from node.store.home import Home
from protocol import rules as rules_v1
from protocol.errors import UserError
from protocol.ledger import Task
from protocol.v1.deadlines import DeadlineCall, due_calls
from protocol.v2 import rules as rules_v2
from protocol.versions import AnyTask

NETWORK_FILE, OLD_NETWORK_FILE, NEXT_NETWORK_FILE = (f"network{x}.toml" for x in ("", "-v1", "-v2"))
_POLL_S = 1

Report = Callable[[str], None]


@dataclass(frozen=True)
class UpgradePlan:
    """What an upgrade found, and so what it will do."""

    homes: list[Home]
    live_jobs: list[Job]
    open_tasks: int
    staked_wei: int
    rules: rules_v2.RulesV2


def successor_rules(old: rules_v1.Rules) -> rules_v2.RulesV2:
    """Keep the network's own stakes and times, and take the rest from its preset."""
    is_production = old.stake_wei == rules_v1.PRODUCTION_RULES.stake_wei
    preset = rules_v2.PRODUCTION_RULES if is_production else rules_v2.DEVNET_RULES
    kept = {name: getattr(old, name) for name in preset.__struct_fields__ if hasattr(old, name)}
    return replace(preset, **kept, min_dispute_s=old.min_appeal_s)


def require_no_pending_upgrade(folder: Path) -> None:
    if (folder / NEXT_NETWORK_FILE).exists():
        raise UserError(
            f"The upgrade of {folder} was stopped half way. Finish it with "
            f"`peertune upgrade --dir {folder}`. Nothing is lost."
        )


class _Ledger:
    """A network's state, read without a node."""

    def __init__(self, network: NetworkFile) -> None:
        self.reader, self.state = reader_for(network), empty_state(network)
        self._next_block = network.first_block

    def open_tasks(self) -> list[AnyTask]:
        head = self.reader.head()
        for log in self.reader.logs(self._next_block, head.block):
            self.state.apply_log(log)
        self.state.head, self._next_block = head, max(self._next_block, head.block + 1)
        return list(self.state.open_tasks.values())

    def staked_wei(self, homes: Sequence[Home]) -> int:
        stakes = (self.state.stakes(home.existing_key().address) for home in homes)
        return sum(stake.amount_wei for each in stakes for stake in each.values())


class DevnetUpgrade:
    """The upgrade of a stopped devnet: its contracts, and every home in its folder."""

    def __init__(self, folder: Path, funder_key: bytes | None, report: Report) -> None:
        if not (folder / NETWORK_FILE).exists():
            raise UserError(f"{folder} holds no devnet: it has no {NETWORK_FILE}.")
        self.network = read_network_file(folder / NETWORK_FILE)
        self._folder = folder
        self._options = ChainOptions(funder_key=funder_key)
        self._report = report
        self._homes = [Home(path.parent) for path in sorted(folder.glob(f"*/{NETWORK_FILE}"))]

    def plan(self) -> UpgradePlan:
        for home in self._homes:
            with home.locked():  # Says so if the devnet is running.
                pass
        with self._running([]):
            ledger = _Ledger(self.network)
            open_tasks, rules = len(ledger.open_tasks()), ledger.reader.contracts.rules
        assert isinstance(rules, rules_v1.Rules)
        jobs = [job for home in self._homes for job in _live_jobs(home)]
        return UpgradePlan(
            self._homes, jobs, open_tasks, ledger.staked_wei(self._homes), successor_rules(rules)
        )

    def run(self, plan: UpgradePlan, models: Sequence[str]) -> NetworkFile:
        pending = self._folder / NEXT_NETWORK_FILE
        if not pending.exists():
            if plan.open_tasks or plan.live_jobs:
                self._end_tasks([*models, *(job.options.model_folder for job in plan.live_jobs)])
            write_atomically(pending, self._deploy(plan.rules).to_toml().encode(), 0o644)
        successor = read_network_file(pending)
        with ExitStack() as locks:
            for home in self._homes:
                locks.enter_context(home.locked())
                switch_home(home, successor)
            write_atomically(
                self._folder / OLD_NETWORK_FILE, self.network.to_toml().encode(), 0o644
            )
            pending.replace(self._folder / NETWORK_FILE)
        return successor

    def _running(self, nodes: Sequence[DevnetNode]) -> AbstractContextManager[Devnet]:
        # The rules and the tariff are those of a new devnet, which this is not.
        return run_devnet(
            self._folder,
            nodes,
            rules_v1.DEVNET_RULES,
            self.network.tariff,
            self._options,
            lambda _: None,
        )

    def _end_tasks(self, models: Sequence[str]) -> None:
        names = [home.path.name for home in self._homes]
        trainers, verifiers = (
            sum(x.startswith(role) for x in names) for role in ("trainer", "verifier")
        )
        nodes = plan_nodes(self._folder, verifiers + 2, list(dict.fromkeys(models)), trainers)
        self._report(f"Starting {len(nodes)} nodes on version 1, until their work has ended.")
        with self._running(nodes) as devnet:
            ledger, said = _Ledger(self.network), None
            keeper = funded_deployer(self._folder, self.network.rpc, self._options)
            while (tasks := ledger.open_tasks()) or any(map(_live_jobs, self._homes)):
                if len(tasks) != said:
                    self._report(f"Waiting for {len(tasks)} open task(s).")
                said = len(tasks)
                for child in (*devnet.chain.all, *devnet.nodes.all):
                    child.require_running()
                own = {node.address for node in nodes}
                for task in tasks:
                    if isinstance(task, Task) and not any(map(task.involves, own)):
                        _move_on(ledger, task, keeper)
                time.sleep(_POLL_S)

    def _deploy(self, rules: rules_v2.RulesV2) -> NetworkFile:
        old = self.network
        self._report("Deploying version 2 of the contracts.")
        with self._running([]):
            registry = reader_for(old).contracts.addresses["Registry"]
            deployer = funded_deployer(self._folder, old.rpc, self._options)
            deployed = deploy_v2(deployer, rules, old.confirmations, registry)
        is_production = old.tariff == rules_v1.PRODUCTION_TARIFF
        return replace(
            old,
            version=2,
            market=deployed.market,
            deploy_block=deployed.block,
            deploy_block_hash=deployed.block_hash,
            tariff=rules_v2.PRODUCTION_TARIFF if is_production else old.tariff,
            predecessor=Predecessor(old.market, old.deploy_block, old.deploy_block_hash),
        )


def _move_on(ledger: _Ledger, task: Task, keeper: Sender) -> None:
    """Make the due calls of a stranger's task, whose own nodes may be gone for good."""
    contracts = ledger.reader.contracts
    assert isinstance(contracts, Contracts)
    for kind, group in due_calls(task, ledger.state.head):
        call = {
            DeadlineCall.DRAW: contracts.draw(task.terms, group),
            DeadlineCall.ADVANCE_CHECK: contracts.advance_check(task.terms, group),
            DeadlineCall.ADVANCE_TASK: contracts.advance(task.terms),
        }[kind]
        with suppress(RevertedError):
            keeper.send(call.to, call.data)


def plan_home(home: Home, successor: NetworkFile) -> UpgradePlan:
    """Check that the home can follow its network to `successor`. Raises `UserError` if not."""
    current, old = read_network_file(home.network_file), successor.before_upgrade()
    if successor.version == 1:
        raise UserError("That network is still on version 1. Its operator must upgrade it first.")
    if old is None or old.id != current.id:
        raise UserError(f"That is not the version 2 of the network that {home.path} belongs to.")
    with home.locked():
        rules = reader_for(replace(successor, rpc=current.rpc)).contracts.rules
        ledger, address = _Ledger(current), home.existing_key().address
        tasks, jobs = sum(task.involves(address) for task in ledger.open_tasks()), _live_jobs(home)
    if tasks or jobs:
        raise UserError(
            f"This home has {len(jobs)} running job(s), and a part in {tasks} open task(s). They "
            "must end on version 1: run `peertune node` as before, without --join or --bootstrap, "
            "until they have. `peertune cancel` ends a job. Nothing was changed."
        )
    assert isinstance(rules, rules_v2.RulesV2)
    return UpgradePlan([home], [], 0, ledger.staked_wei([home]), rules)


def switch_home(home: Home, successor: NetworkFile) -> None:
    """Point a locked home at the new contracts. Its own endpoint and peers stay."""
    current, old = read_network_file(home.network_file), successor.before_upgrade()
    if old is None or current.id != old.id:
        return  # It has been switched, or is another network's.
    with closing(Database(home.database_file)) as database:
        # Those blocks were read for the old contracts' events alone.
        database.drop_logs_after(successor.deploy_block - 1)
    own = {"rpc": current.rpc, "bootstrap": current.bootstrap, "trusted": current.trusted}
    write_atomically(home.network_file, replace(successor, **own).to_toml().encode())


def _live_jobs(home: Home) -> list[Job]:
    with closing(Database(home.database_file)) as database:
        return [job for job in JobStore(database).all() if job.is_live]
