"""One run: the chain, the links and the machines under a virtual clock, until all is settled."""

import hashlib
import logging
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from contextvars import Context
from pathlib import Path

import trio
import trio.testing

from bootstrap.network_file import NetworkFile
from node.jobs.request import JobRequest, PrecisionChoice
from node.models.resolve import resolve_model
from protocol.exact import ARITHMETIC
from protocol.model import pool_id
from protocol.rules import TRAINERS
from tests.simulation import invariants
from tests.simulation.cases import SHORT_OUTAGE_S
from tests.simulation.chain import CHAIN_ID, DEPLOY_BLOCK, Blockchain
from tests.simulation.endpoint import URL
from tests.simulation.machine import Machine
from tests.simulation.network import Links
from tests.simulation.process import chance_of, current_process
from tests.simulation.system import simulated_system

STEPS = 3
# After the last fault. A long outage can cost a whole training deadline, and then a retry.
SETTLE_TIMEOUT_S = 400
SETTLE_TIMEOUT_AFTER_LONG_OUTAGE_S = 2000
_LOOK_EVERY_S = 2


class World:
    """One simulated run of a case, with what it has found wrong."""

    def __init__(self, case, dispatcher, show=None):
        self.case, self.dispatcher = case, dispatcher
        self.faults_found = []
        self.logged_steps = set()
        self.struck, self.jobs = Counter(), Counter()
        self.long_away = set()  # The addresses that had an outage past the deadlines.
        self.cheats = set()
        self.results = []
        # A scenario's hook in each step: it may wait, kill the machine, or ask for a forgery.
        self.is_forged = lambda _machine, _spec, _step: False
        self.seconds = 0.0
        self.request = JobRequest(
            str(dispatcher.examples),
            str(dispatcher.model),
            steps=STEPS,
            batch_size=2,
            rank=2,
            target_modules=("v_proj",),
            learning_rate=0.01,
            precision=PrecisionChoice.AUTO,
        )
        model_id = resolve_model(str(dispatcher.model)).pin.id
        self._pools = model_id, pool_id(model_id, ARITHMETIC)
        self._show = show
        self._trace = hashlib.sha256()
        self._faults_end_at = 0.0

    @property
    def digest(self):
        return self._trace.hexdigest()[:16]

    def run(self):
        with (
            tempfile.TemporaryDirectory(prefix="peertune-simulation-") as folder,
            simulated_system(self.case.seed),
            self._capturing_logs(),
            ExitStack() as self.patches,
        ):
            self.folder = Path(folder)
            trio.run(self._run, clock=trio.testing.MockClock(autojump_threshold=0))
        return self

    def chance(self, *names):
        return chance_of(self.case.seed, *names)

    def outside(self, function, *arguments):
        """On the real system, even if a node's code is the caller."""
        return Context().run(function, *arguments)

    def note(self, who, what):
        line = f"{trio.current_time():9.3f} {who:<11} {what}"
        self._trace.update(line.encode())
        if self._show:
            self._show(line)

    def note_step(self, step):
        self.note(step[0], f"trains step {step[2]}")
        if step in self.logged_steps:
            self.faults_found.append(f"{step[0]} trained step {step[2]} again after logging it")

    def name_of(self, address):
        return next((x.name for x in self.machines.values() if x.keys.address == address), address)

    def has_enough_nodes(self, state):
        verifiers = sum(plan.verifier for plan in self.case.plans)
        is_late = trio.current_time() > 60
        has_scenario = any(plan.scenario for plan in self.case.plans)
        trainers = sum(plan.trainer for plan in self.case.plans) if has_scenario else 1
        is_whole = all(len(state.pool(pool)) == verifiers for pool in self._pools)
        return len(state.pool(TRAINERS)) >= trainers and (is_late or is_whole)

    def inject_at(self, machine, moment, number):
        what = machine.effects[number - 1]
        is_first = machine.effects.index(what) == number - 1
        names = [(moment, str(number))]
        if is_first:
            names.append((moment, what))
        for fault in self.case.faults:
            if fault.at_effect in names and machine.name in fault.machines:
                self.inject(fault)

    async def _run(self):
        case = self.case
        async with trio.open_nursery() as self._nursery:
            self.chain = Blockchain(self, case.most_wait_blocks, case.rules, case.base_fee_wei)
            self.links = Links(self, case.link_faults, self._nursery)
            deployed = CHAIN_ID, self.chain.market, DEPLOY_BLOCK, self.chain.hash_of(DEPLOY_BLOCK)
            self.network_file = NetworkFile(
                self.chain.version, URL, *deployed, False, (), case.tariff
            )
            self.machines = {plan.name: Machine(self, plan) for plan in case.plans}
            self._nursery.start_soon(self.chain.keep_mining)
            for machine in self.machines.values():
                self.chain.fund(machine.keys.address)
                self._nursery.start_soon(machine.run)
            self._nursery.start_soon(self._inject_timed_faults)
            await self._run_until_settled()
            self.seconds = trio.current_time()
            for machine in self.machines.values():
                machine.process.end()
            self._nursery.cancel_scope.cancel()

    async def _run_until_settled(self):
        while True:
            await trio.sleep(_LOOK_EVERY_S)
            calm_s = trio.current_time() - self._faults_end_at
            if calm_s > 0 and not next(invariants.unfinished(self), None):
                break
            if calm_s > (
                SETTLE_TIMEOUT_AFTER_LONG_OUTAGE_S if self.long_away else SETTLE_TIMEOUT_S
            ):
                self.faults_found += invariants.unfinished(self)
                break
        self.faults_found += invariants.broken(self)

    async def _inject_timed_faults(self):
        for fault in self.case.faults:
            if fault.at_s is not None:
                await trio.sleep_until(fault.at_s)
                self.inject(fault)

    def inject(self, fault):
        self.note("fault", f"{fault.kind} for {fault.lasts_s:.1f} s: {' '.join(fault.machines)}")
        self.struck[fault.kind] += 1
        self._faults_end_at = max(self._faults_end_at, trio.current_time() + fault.lasts_s)
        for machine in map(self.machines.get, fault.machines):
            if fault.lasts_s > SHORT_OUTAGE_S:
                self.long_away.add(machine.keys.address)
            match fault.kind:
                case "kill":
                    machine.kill(fault.lasts_s)
                case "disk full":
                    self._set_for(fault.lasts_s, machine, "is_disk_full", True)
                case "partition":
                    self._set_for(fault.lasts_s, machine, "side", self.struck[fault.kind])
                case "endpoint down":
                    self._set_for(fault.lasts_s, machine.endpoint, "is_down", True)

    def _set_for(self, seconds, part, name, value):
        async def restore(before):
            await trio.sleep(seconds)
            setattr(part, name, before)

        self._nursery.start_soon(restore, getattr(part, name))
        setattr(part, name, value)

    @contextmanager
    def _capturing_logs(self):
        handler = logging.Handler()
        handler.emit = self._take_log_record
        loggers = [logging.getLogger(name) for name in ("node", "tests.simulation")]
        for logger in loggers:
            logger.setLevel(logging.INFO)
            logger.addHandler(handler)
        try:
            yield
        finally:
            for logger in loggers:
                logger.removeHandler(handler)

    def _take_log_record(self, record):
        """Log lines hold paths, so they are shown but are no part of the digest."""
        process = current_process.get()
        if process and process.is_dead:
            return
        who = process.machine.name if process else "simulation"
        if self._show:
            self._show(
                f"{trio.current_time():9.3f} {who:<11} | {logging.Formatter().format(record)}"
            )
        if record.levelno >= logging.ERROR:
            cause = f" {record.exc_info[1]!r}" if record.exc_info else ""
            self.faults_found.append(f"{who} logged an error: {record.getMessage()}{cause}")
