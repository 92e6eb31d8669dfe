"""What a node asks of its worker, and the answers. Large things travel as paths."""

from collections.abc import Callable
from enum import StrEnum
from typing import Protocol, TypeVar

from node.data.readers.examples import Columns
from protocol.adapter import Layout
from protocol.codec import Record
from protocol.early_stopping import Incentive as Incentive
from protocol.ledger import Commitment
from protocol.rows import Row
from protocol.task import Dataset, Spec
from protocol.votes import Ballot


class FindDevice(Record, frozen=True):
    """Answered with a `Device`."""


class Device(Record, frozen=True):
    name: str
    memory_bytes: int | None  # None for the CPU.
    flops: float  # At float32 matrix products.
    count: int = 1  # Of GPUs, from this one on.
    folds_exactly: bool = True


class Prepare(Record, frozen=True):
    model_folder: str
    data_file: str
    rows_file: str
    max_length: int | None
    train_on_prompt: bool
    skip_bad_rows: bool
    rank: int
    target_modules: tuple[str, ...]  # Empty for all linear layers.
    columns: Columns = Columns()
    tokenizer_folder: str | None = None  # In place of the model's own.
    salt_key: bytes | None = None  # With one, the same rows get the same salts again.
    start_folder: str | None = None  # A PEFT adapter, whose rank and layers are then the job's.
    start_file: str | None = None  # Gets it, in the job's layout.


class Preparation(Record, frozen=True):
    data: Dataset
    layout: Layout
    model_parameters: int
    target_modules: tuple[str, ...]
    transposed: bool  # Whether the layers are GPT-2's Conv1D.
    shape: str
    notes: tuple[str, ...]
    # Of the adapter that the job begins with, if it was given one.
    start_adapter: bytes | None = None
    rank: int | None = None
    alpha: float | None = None


class PrepareEval(Record, frozen=True):
    training: Prepare
    eval_file: str
    folder: str  # Gets the rows, in parts.


class EvalPreparation(Record, frozen=True):
    rows: int
    notes: tuple[str, ...]


class SaveTokenizer(Record, frozen=True):
    """Answered with the `Prompting` that goes with it."""

    model_folder: str
    shape: str
    folder: str


class PromptStyle(StrEnum):
    CHAT_TEMPLATE = "chat template"
    PLAIN = "plain"
    TEXT = "text"


class Prompting(Record, frozen=True):
    style: PromptStyle
    before: str  # What surrounds a lone prompt.
    after: str
    takes_turns: bool
    stop_tokens: tuple[int, ...]


class Assignment(Record, frozen=True):
    """What both training and checking start from."""

    model_folder: str
    spec: Spec
    split_seed: bytes
    start_file: str | None
    adapter_file: str


class Train(Record, frozen=True):
    assignment: Assignment
    rows_file: str
    log_folder: str
    incentive: Incentive | None = None
    devices: int = 1


class StepDone(Record, frozen=True):
    steps_done: int
    loss: float
    tokens: int


class CheckForm(Record, frozen=True):
    assignment: Assignment


class CheckWork(Record, frozen=True):
    assignment: Assignment
    commitment: Commitment
    group: int
    seed: bytes
    appeal_seed: bytes | None
    opening_file: str | None
    held_out_file: str | None


class Finding(Record, frozen=True):
    ballot: Ballot
    detail: str


class GenerateSample(Record, frozen=True):
    assignment: Assignment
    held_out_file: str


class SampleAnswers(Record, frozen=True):
    prompt: str
    before: str
    after: str


class Evaluate(Record, frozen=True):
    assignment: Assignment
    rows_file: str  # Holds `EvalRows`.


class EvalRows(Record, frozen=True):
    rows: tuple[Row, ...]


class SummedLosses(Record, frozen=True):
    rows: int
    labels: int
    before: float
    after: float


class AdapterOnBase(Record, frozen=True):
    """Any PEFT LoRA folder, not only a job's."""

    adapter_folder: str
    model_folder: str
    tokenizer_folder: str
    shape: str | None = None  # Of the training rows, if the folder records it.


class Merge(Record, frozen=True):
    source: AdapterOnBase
    out_folder: str
    dtype: str


class Merged(Record, frozen=True):
    parameters: int
    untied: bool
    max_logit_error: float
    prompting: Prompting | None


class OpenChat(Record, frozen=True):
    """Answered with a `Prompting`, once the model is loaded."""

    source: AdapterOnBase


class GenerateReply(Record, frozen=True):
    source: AdapterOnBase
    with_adapter: bool
    system: str | None
    turns: tuple[str, ...]  # The user's and the model's by turns, and the user's last.
    max_tokens: int
    temperature: float
    seed: int


class Reply(Record, frozen=True):
    prompt: str  # As the model saw it.
    text: str
    has_ended: bool


class Failure(Record, frozen=True):
    fault: str
    message: str


class Packet(Record, frozen=True):
    kind: str
    body: bytes


R = TypeVar("R", bound=Record)


class Worker(Protocol):
    async def run(
        self, order: Record, answer: type[R], on_step: Callable[[StepDone], None] | None = None
    ) -> R:
        """Carry out one order at a time. Cancelling abandons the order and frees the machine."""
