"""The product's worker code on a tiny model, in this process, taking virtual time."""

import os
from contextvars import Context
from pathlib import Path
from unittest.mock import patch

import trio
from msgspec.structs import replace

from node.common.files import write_atomically
from node.worker import messages
from node.worker.client import answer_in
from node.worker.dispatch import WorkerDispatcher
from node.worker.handlers.train import Training
from node.worker.serve import _failure
from protocol.codec import encode
from protocol.hashing import content_hash
from tests.simulation import threads
from tests.simulation.life import chance_of, current_life
from tests.tiny import make_tiny_llama, write_examples
from tests.workbench import InlineScribe

STEP_S = 3.0
ORDER_S = 1.0
_CACHED_CHECKS = 64


class _TimedTraining(Training):
    """Its steps take time, and logging one is an effect."""

    scribe = InlineScribe

    def __init__(self, engine, assignment, rows, log):
        super().__init__(engine, assignment, rows, log)
        self._life = current_life.get()
        self._append, log.append = log.append, self._append_or_tear

    def compute(self, step, weights):
        self._step = (self._life.machine.name, self.spec.hash, step)
        self._life.machine.world.note_step(self._step)
        threads.sleep(STEP_S)
        machine = self._life.machine
        if machine.world.is_forged(machine, self.spec, step):
            machine.world.cheats.add(machine.keys.address)
            return super().compute(step + 1, weights)
        return super().compute(step, weights)

    def _append_or_tear(self, weights, entry):
        """Until the effect, the record lies half written, as a kill or a full disk leaves it."""
        self._life.require_alive()
        self._append(weights, entry)
        path = self.log._file
        whole = path.read_bytes()
        os.truncate(path, len(whole) - len(entry) // 2)
        with self._life.effect("log", f"step-{self._step[2]}", on_disk=True):
            path.write_bytes(whole)
            self._life.machine.world.logged_steps.add(self._step)


class Workshop(WorkerDispatcher):
    """One desk for all nodes and runs. No cache of its changes what a run does."""

    training = _TimedTraining

    def __init__(self, folder):
        super().__init__("cpu", 1)
        self.model = make_tiny_llama(folder / "tiny")
        self.examples = write_examples(folder / "examples.jsonl", 40)
        self._scratch = folder / "prepared"
        self._prepared, self._checked, self._engines = {}, {}, {}

    def answer(self, order, report):
        match order:
            case messages.Prepare():
                return self._prepare(order, "rows_file")
            case messages.SaveTokenizer():
                return self._prepare(order, "folder")
            case messages.CheckWork():
                return self._check(order)
        return self._carry_out(order, report)

    def _carry_out(self, order, report=None):
        return self.carry_out(messages.Packet(type(order).__name__, encode(order)), report)

    def _prepare(self, order, field):
        key = replace(order, **{field: ""})
        if key not in self._prepared:
            made = self._scratch / str(len(self._prepared))
            with patch("random._urandom", chance_of("salts").randbytes):
                answer = Context().run(self._carry_out, replace(order, **{field: str(made)}))
            files = sorted(made.iterdir()) if made.is_dir() else [made]
            self._prepared[key] = answer, {x.relative_to(made): x.read_bytes() for x in files}
        answer, files = self._prepared[key]
        for name, data in files.items():
            write_atomically(Path(getattr(order, field)) / name, data)
        return answer

    def _check(self, order):
        """A group's seats are given the same bytes, and would find the same."""

        def content(name):
            return name and content_hash(Path(name).read_bytes()).hex()

        given = order.assignment
        key = replace(
            order,
            assignment=replace(
                given,
                adapter_file=content(given.adapter_file),
                start_file=content(given.start_file),
            ),
            opening_file=content(order.opening_file),
            held_out_file=content(order.held_out_file),
        )
        if key not in self._checked:
            self._checked = dict(list(self._checked.items())[-_CACHED_CHECKS:])
            self._checked[key] = Context().run(self._carry_out, order)
        return self._checked[key]

    def engine_for(self, assignment):
        key = replace(assignment.spec.recipe, seed=0)
        if key not in self._engines:
            self._loaded = None
            self._engines[key] = Context().run(super().engine_for, assignment)
        return self._engines[key]


class SimulatedWorker:
    def __init__(self, workshop):
        self._workshop = workshop
        self._turn = trio.StrictFIFOLock()

    async def run(self, order, answer, on_step=None):
        def work():
            threads.sleep(ORDER_S)
            try:
                return self._workshop.answer(order, on_step or (lambda _step: None))
            except Exception as error:
                return _failure(error)

        async with self._turn:
            record = await threads.run_blocking(work)
        return answer_in(messages.Packet(type(record).__name__, encode(record)), answer)
