"""Hands each order to the code that carries it out, keeping the last model loaded."""

import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers

from node.store.gradient_log import TrainingLog
from node.store.row_files import read_training_rows
from node.worker import orders
from node.worker.chatting import Chatting
from node.worker.checking import check_form, check_work
from node.worker.choosing import Choosing
from node.worker.devices import pick_device
from node.worker.engine import Engine
from node.worker.evaluating import evaluate, prepare_eval
from node.worker.folding import USUAL_RECIPE, folds_exactly
from node.worker.merging import merge_adapter
from node.worker.preparing import prepare_job
from node.worker.prompting import keep_tokenizer
from node.worker.team.leader import Team
from node.worker.training import Training
from node.worker.trying import try_adapter
from protocol.codec import Record, decode
from protocol.errors import PeerError
from protocol.ledger import Commitment


class Desk:
    def __init__(self, device: str, threads: int) -> None:
        torch.set_num_threads(threads)
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        warnings.simplefilter("once")
        self._device = pick_device(device)
        self._threads = threads
        self.team: Team | None = None
        self._loaded: tuple[tuple[str, str], Engine] | None = None
        self._chatting: Chatting | None = None

    def carry_out(self, packet: orders.Packet, report: Callable[[Record], None]) -> Record:
        order = decode(packet.body, getattr(orders, packet.kind))
        if isinstance(order, orders.Prepare):
            return prepare_job(order)
        match order:
            case orders.FindDevice():
                return self._describe_device()
            case orders.PrepareEval():
                return prepare_eval(order)
            case orders.SaveTokenizer():
                return keep_tokenizer(order)
            case orders.Merge():
                return merge_adapter(order)
            case orders.OpenChat():
                return self._chatting_with(order.source).prompting
            case orders.Ask():
                return self._chatting_with(order.source).reply(order)
        engine = self.engine_for(order.assignment)
        match order:
            case orders.Train():
                return self._train(engine, order, report)
            case orders.CheckForm():
                return check_form(engine, order)
            case orders.CheckWork():
                return check_work(engine, order)
            case orders.Evaluate():
                return evaluate(engine, order)
        return try_adapter(engine, order)

    training = Training

    def _train(
        self, engine: Engine, order: orders.Train, report: Callable[[Record], None]
    ) -> Commitment:
        assignment, spec, folder = order.assignment, order.assignment.spec, Path(order.log_folder)
        rows = read_training_rows(Path(order.rows_file), spec, assignment.split_seed)
        if order.devices > 1 and self.team is None:
            self.team = Team(order.devices, self._device, self._threads)
        with self.team.sharing(engine, assignment) if self.team else nullcontext():
            if spec.bounds:
                choosing = Choosing(engine, assignment, rows, folder, order.incentive)
                return choosing.run(self.training, report)
            return self.training(engine, assignment, rows, TrainingLog(folder, spec)).run(report)

    def _describe_device(self) -> orders.Device:
        flops = _matmul_flops(self._device)  # A driver can list a GPU, yet fail on it.
        if self._device.type != "cuda":
            return orders.Device("the CPU", None, flops)
        found = torch.cuda.get_device_properties(self._device)
        count = torch.cuda.device_count() - (self._device.index or 0)
        folds = folds_exactly(USUAL_RECIPE, self._device)
        return orders.Device(found.name, found.total_memory, flops, count, folds)

    def _chatting_with(self, source: orders.AdapterOnBase) -> Chatting:
        if self._chatting is None or self._chatting.source != source:
            self._chatting = Chatting(source, self._device)
        return self._chatting

    def engine_for(self, assignment: orders.Assignment) -> Engine:
        spec = assignment.spec
        key = (assignment.model_folder, spec.recipe.precision)
        if self._loaded is None or self._loaded[0] != key:
            self._loaded = None  # Two models may not fit at once.
            self._loaded = key, Engine(Path(key[0]), spec.recipe.precision, self._device)
        engine = self._loaded[1]
        engine.adapt(spec.recipe)
        found = (engine.layout.hash, engine.layout.size, engine.model_parameters)
        if found != (spec.layout_hash, spec.adapter_parameters, spec.model_parameters):
            raise PeerError("the task describes other tensors than its recipe gives on this model")
        return engine


def _matmul_flops(device: torch.device) -> float:
    size = 4096 if device.type == "cuda" else 512
    factor, best_s = torch.ones(size, size, device=device), float("inf")
    for _ in range(4):
        started = time.perf_counter()
        (factor @ factor)[0, 0].item()
        best_s = min(best_s, time.perf_counter() - started)
    return 2 * size**3 / best_s
