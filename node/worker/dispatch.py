"""Hands each order to the code that carries it out, keeping the last model loaded."""

import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers

from node.store.gradient_log import GradientLog
from node.store.row_files import read_training_rows
from node.worker import messages
from node.worker.compute.devices import pick_device
from node.worker.compute.engine import Engine
from node.worker.compute.gpu_fold import USUAL_RECIPE, folds_exactly
from node.worker.distributed.leader import Team
from node.worker.handlers.chat import Chatting, try_adapter
from node.worker.handlers.check import check_form, check_work
from node.worker.handlers.evaluate import evaluate, prepare_eval
from node.worker.handlers.lr_search import Choosing
from node.worker.handlers.merge import merge_adapter
from node.worker.handlers.prepare import prepare_job
from node.worker.handlers.prompts import keep_tokenizer
from node.worker.handlers.train import Training
from protocol.codec import Record, decode
from protocol.errors import PeerError
from protocol.ledger import Commitment


class WorkerDispatcher:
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

    def carry_out(self, packet: messages.Packet, report: Callable[[Record], None]) -> Record:
        order = decode(packet.body, getattr(messages, packet.kind))
        if isinstance(order, messages.Prepare):
            return prepare_job(order)
        match order:
            case messages.FindDevice():
                return self._describe_device()
            case messages.PrepareEval():
                return prepare_eval(order)
            case messages.SaveTokenizer():
                return keep_tokenizer(order)
            case messages.Merge():
                return merge_adapter(order)
            case messages.OpenChat():
                return self._chatting_with(order.source).prompting
            case messages.GenerateReply():
                return self._chatting_with(order.source).reply(order)
        engine = self.engine_for(order.assignment)
        match order:
            case messages.Train():
                return self._train(engine, order, report)
            case messages.CheckForm():
                return check_form(engine, order)
            case messages.CheckWork():
                return check_work(engine, order)
            case messages.Evaluate():
                return evaluate(engine, order)
        return try_adapter(engine, order)

    training = Training

    def _train(
        self, engine: Engine, order: messages.Train, report: Callable[[Record], None]
    ) -> Commitment:
        assignment, spec, folder = order.assignment, order.assignment.spec, Path(order.log_folder)
        rows = read_training_rows(Path(order.rows_file), spec, assignment.split_seed)
        if order.devices > 1 and self.team is None:
            self.team = Team(order.devices, self._device, self._threads)
        with self.team.sharing(engine, assignment) if self.team else nullcontext():
            if spec.bounds:
                choosing = Choosing(engine, assignment, rows, folder, order.incentive)
                return choosing.run(self.training, report)
            return self.training(engine, assignment, rows, GradientLog(folder, spec)).run(report)

    def _describe_device(self) -> messages.Device:
        flops = _matmul_flops(self._device)  # A driver can list a GPU, yet fail on it.
        if self._device.type != "cuda":
            return messages.Device("the CPU", None, flops)
        found = torch.cuda.get_device_properties(self._device)
        count = torch.cuda.device_count() - (self._device.index or 0)
        folds = folds_exactly(USUAL_RECIPE, self._device)
        return messages.Device(found.name, found.total_memory, flops, count, folds)

    def _chatting_with(self, source: messages.AdapterOnBase) -> Chatting:
        if self._chatting is None or self._chatting.source != source:
            self._chatting = Chatting(source, self._device)
        return self._chatting

    def engine_for(self, assignment: messages.Assignment) -> Engine:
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
