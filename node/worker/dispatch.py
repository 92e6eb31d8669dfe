"""Routes each request to its handler."""

import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers

from node.store.row_files import read_training_rows
from node.store.windowed_log import open_log
from node.worker import messages
from node.worker.compute.devices import pick_device
from node.worker.compute.engine import Engine
from node.worker.compute.exact.engine import ExactEngine
from node.worker.compute.exact.selection import backend_tests
from node.worker.compute.float_engine import FloatEngine
from node.worker.compute.gpu_fold import SELF_TEST_RECIPE, folds_exactly
from node.worker.compute.lora_model import LoraModel
from node.worker.distributed.leader import Leader
from node.worker.handlers.chat import ChatModel, generate_sample
from node.worker.handlers.check import check_form, check_work
from node.worker.handlers.evaluate import evaluate, prepare_eval
from node.worker.handlers.held_out import measure_rows
from node.worker.handlers.log_checks import check_blocks, check_delivery
from node.worker.handlers.lr_search import OpenRecipeTraining
from node.worker.handlers.merge import merge_adapter
from node.worker.handlers.prepare import prepare_job
from node.worker.handlers.prompts import export_tokenizer
from node.worker.handlers.replay import rebuild_rows, replay_task
from node.worker.handlers.step_check import check_step
from node.worker.handlers.train import TrainingLoop
from protocol.codec import Record, decode
from protocol.errors import PeerError
from protocol.ledger import Commitment
from protocol.task import Precision


class WorkerDispatcher:
    """The state of a worker process: its device, its last loaded model, and any helpers."""

    training_loop = TrainingLoop

    def __init__(self, device: str, threads: int) -> None:
        torch.set_num_threads(threads)
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        warnings.simplefilter("once")
        self._device = pick_device(device)
        self._threads = threads
        self.leader: Leader | None = None
        self._loaded: tuple[tuple[str, str], Engine] | None = None
        self._chat_model: ChatModel | None = None

    def handle(self, packet: messages.Packet, report: Callable[[Record], None]) -> Record:
        """Run one request and return its response. `report` is sent progress meanwhile."""
        request = decode(packet.body, getattr(messages, packet.kind))
        match request:
            case messages.Prepare():
                return prepare_job(request)
            case messages.FindDevice():
                return self._describe_device()
            case messages.ProveExact():
                return messages.BackendTests(backend_tests(self._device, self._threads))
            case messages.PrepareEval():
                return prepare_eval(request)
            case messages.RebuildRows():
                return rebuild_rows(request)
            case messages.SaveTokenizer():
                return export_tokenizer(request)
            case messages.Merge():
                return merge_adapter(request)
            case messages.OpenChat():
                return self._chat_model_for(request.source).prompting
            case messages.GenerateReply():
                return self._chat_model_for(request.source).reply(request)
            case messages.GenerateSample():
                return generate_sample(self._float_model_for(request.assignment), request)
            case messages.Train():
                return self._train(request, report)
        engine = self.engine_for(request.assignment)
        match request:
            case messages.Replay():
                return replay_task(engine, request, report)
            case messages.CheckForm():
                return check_form(engine, request)
            case messages.CheckWork():
                return check_work(engine, request)
            case messages.CheckDelivery():
                return check_delivery(engine, request)
            case messages.CheckBlocks():
                return check_blocks(engine, request)
            case messages.CheckStep():
                return check_step(engine, request)
            case messages.MeasureRows():
                return measure_rows(engine, request)
        return evaluate(engine, request)

    def _train(self, request: messages.Train, report: Callable[[Record], None]) -> Commitment:
        if request.devices > 1 and self.leader is None:
            self.leader = Leader(request.devices, self._device, self._threads)
        engine = self.engine_for(request.assignment)
        assignment, folder = request.assignment, Path(request.log_folder)
        spec = assignment.spec
        rows = read_training_rows(Path(request.rows_file), spec, assignment.split_seed)
        with self.leader.sharing_batches(engine, assignment) if self.leader else nullcontext():
            if spec.bounds:
                training = OpenRecipeTraining(engine, assignment, rows, folder, request.incentive)
                return training.run(self.training_loop, report)
            log = open_log(folder, spec)
            return self.training_loop(engine, assignment, rows, log).run(report)

    def _describe_device(self) -> messages.Device:
        flops = _matmul_flops(self._device)  # A driver can list a GPU, yet fail on it.
        if self._device.type != "cuda":
            return messages.Device("the CPU", None, flops)
        found = torch.cuda.get_device_properties(self._device)
        count = torch.cuda.device_count() - (self._device.index or 0)
        folds = folds_exactly(SELF_TEST_RECIPE, self._device)
        return messages.Device(found.name, found.total_memory, flops, count, folds)

    def _chat_model_for(self, source: messages.AdapterOnBase) -> ChatModel:
        if self._chat_model is None or self._chat_model.source != source:
            self._chat_model = ChatModel(source, self._device)
        return self._chat_model

    def _float_model_for(self, assignment: messages.Assignment) -> LoraModel:
        """Get the task's model in PEFT, which alone can generate text."""
        recipe = assignment.spec.recipe
        if recipe.precision != Precision.EXACT:
            engine = self.engine_for(assignment)
            assert isinstance(engine, FloatEngine)
            return engine.model
        self._loaded = None  # Two models may not fit at once.
        model = LoraModel(Path(assignment.model_folder), Precision.FLOAT32, self._device)
        model.adapt(recipe)
        return model

    def engine_for(self, assignment: messages.Assignment) -> Engine:
        """Get an engine set to the task's model and recipe, loading the model only if new."""
        spec = assignment.spec
        key = (assignment.model_folder, spec.recipe.precision)
        if self._loaded is None or self._loaded[0] != key:
            self._loaded = None  # Two models may not fit at once.
            self._loaded = key, self._load(Path(assignment.model_folder), spec.recipe.precision)
        engine = self._loaded[1]
        engine.set_recipe(spec.recipe)
        engine.keeps_witness = spec.version == 2
        found = (engine.layout.hash, engine.layout.size, engine.base_parameter_count)
        if found != (spec.layout_hash, spec.adapter_parameters, spec.model_parameters):
            raise PeerError("the task describes other tensors than its recipe gives on this model")
        return engine

    def _load(self, folder: Path, precision: Precision) -> Engine:
        if precision == Precision.EXACT:
            # Its kernels keep their threads, so a leader's take only their share from the start.
            threads = self.leader.own_threads if self.leader else self._threads
            return ExactEngine(folder, self._device, threads)
        return FloatEngine(LoraModel(folder, precision, self._device))


def _matmul_flops(device: torch.device) -> float:
    size = 4096 if device.type == "cuda" else 512
    factor, best_s = torch.ones(size, size, device=device), float("inf")
    for _ in range(4):
        started = time.perf_counter()
        (factor @ factor)[0, 0].item()
        best_s = min(best_s, time.perf_counter() - started)
    return 2 * size**3 / best_s
