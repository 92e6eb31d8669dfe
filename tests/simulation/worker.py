"""The product's worker code on a tiny model, in this process, taking virtual time."""

import os
from contextvars import Context
from pathlib import Path
from unittest.mock import patch

import trio
from msgspec.structs import replace

from node.common.files import write_atomically
from node.worker import messages
from node.worker.client import decode_response
from node.worker.compute.exact.selection import BACKEND_VARIABLE
from node.worker.dispatch import WorkerDispatcher
from node.worker.handlers.train import TrainingLoop
from node.worker.serve import to_failure
from protocol.codec import encode
from protocol.hashing import content_hash
from tests.simulation import threads
from tests.simulation.process import chance_of, current_process
from tests.tiny import make_tiny_llama, write_examples
from tests.workbench import InlineLogWriter

STEP_S = 3.0
REQUEST_S = 1.0
_CACHED_CHECKS = 64


class _TimedTraining(TrainingLoop):
    """Its steps take time, and logging one is an effect."""

    log_writer = InlineLogWriter

    def __init__(self, engine, assignment, rows, log):
        super().__init__(engine, assignment, rows, log)
        self._process = current_process.get()
        self._append, log.append = log.append, self._append_or_tear

    def compute_step(self, step, weights):
        self._step = (self._process.machine.name, self.spec.hash, step)
        self._process.machine.world.note_step(self._step)
        threads.sleep(STEP_S)
        machine = self._process.machine
        if machine.world.is_forged(machine, self.spec, step):
            machine.world.cheats.add(machine.keys.address)
            return super().compute_step(step + 1, weights)
        return super().compute_step(step, weights)

    def _append_or_tear(self, weights, entry, witness):
        """Until the effect, the record lies half written, as a kill or a full disk leaves it."""
        self._process.require_alive()
        path, _ = self.log._locate(len(self.log))
        self._append(weights, entry, witness)
        whole = path.read_bytes()
        os.truncate(path, len(whole) - len(entry) // 2)
        with self._process.effect("log", f"step-{self._step[2]}", on_disk=True):
            path.write_bytes(whole)
            self._process.machine.world.logged_steps.add(self._step)


class SharedDispatcher(WorkerDispatcher):
    """One dispatcher for all nodes and runs. No cache of its changes what a run does."""

    training_loop = _TimedTraining

    def __init__(self, folder):
        super().__init__("cpu", 1)
        self.model = make_tiny_llama(folder / "tiny")
        self.examples = write_examples(folder / "examples.jsonl", 40)
        self._scratch = folder / "prepared"
        self._prepared, self._checked, self._engines = {}, {}, {}
        self._proved = None

    def answer(self, request, report):
        if current_process.get().machine.plan.has_faulty_kernels and _needs_exact(request):
            with patch.dict(os.environ, {BACKEND_VARIABLE: "faulty"}):
                packet = messages.Packet(type(request).__name__, encode(request))
                return Context().run(WorkerDispatcher("cpu", 1).handle, packet, report)
        match request:
            case messages.ProveExact():
                self._proved = self._proved or Context().run(self._handle, request)
                return self._proved
            case messages.Prepare():
                return self._prepare(request, "rows_file")
            case messages.SaveTokenizer():
                return self._prepare(request, "folder")
            case messages.CheckWork():
                return self._check(request)
        return self._handle(request, report)

    def _handle(self, request, report=None):
        return self.handle(messages.Packet(type(request).__name__, encode(request)), report)

    def _prepare(self, request, field):
        key = replace(request, **{field: ""})
        if key not in self._prepared:
            made = self._scratch / str(len(self._prepared))
            with patch("random._urandom", chance_of("salts").randbytes):
                answer = Context().run(self._handle, replace(request, **{field: str(made)}))
            files = sorted(made.iterdir()) if made.is_dir() else [made]
            self._prepared[key] = answer, {x.relative_to(made): x.read_bytes() for x in files}
        answer, files = self._prepared[key]
        for name, data in files.items():
            write_atomically(Path(getattr(request, field)) / name, data)
        return answer

    def _check(self, request):
        """A group's seats are given the same bytes, and would find the same."""

        def content(name):
            return name and content_hash(Path(name).read_bytes()).hex()

        given = request.assignment
        key = replace(
            request,
            assignment=replace(
                given,
                adapter_file=content(given.adapter_file),
                start_file=content(given.start_file),
            ),
            opening_file=content(request.opening_file),
            held_out_file=content(request.held_out_file),
        )
        if key not in self._checked:
            self._checked = dict(list(self._checked.items())[-_CACHED_CHECKS:])
            self._checked[key] = Context().run(self._handle, request)
        return self._checked[key]

    def engine_for(self, assignment):
        key = replace(assignment.spec.recipe, seed=0)
        if key not in self._engines:
            self._loaded = None
            self._engines[key] = Context().run(super().engine_for, assignment)
        self._engines[key].keeps_witness = assignment.spec.version == 2
        return self._engines[key]


def _needs_exact(request):
    assignment = getattr(request, "assignment", None)
    is_exact = assignment is not None and assignment.spec.recipe.arithmetic is not None
    return is_exact or isinstance(request, messages.ProveExact)


class SimulatedWorker:
    """A role's `Worker`, which handles its requests on the shared dispatcher."""

    def __init__(self, dispatcher):
        self._dispatcher = dispatcher
        self._turn = trio.StrictFIFOLock()

    async def run(self, request, answer, on_step=None):
        def work():
            threads.sleep(REQUEST_S)
            try:
                return self._dispatcher.answer(request, on_step or (lambda _step: None))
            except Exception as error:
                return to_failure(error)

        async with self._turn:
            record = await threads.run_blocking(work)
        return decode_response(messages.Packet(type(record).__name__, encode(record)), answer)
