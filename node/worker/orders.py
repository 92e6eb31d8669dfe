"""What a node asks of its worker, and the answers. Large things travel as paths."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from node.data.columns import Columns
from protocol.adapter import Layout
from protocol.codec import Record
from protocol.effort import Incentive as Incentive
from protocol.ledger import Commitment
from protocol.task import Dataset, Spec
from protocol.votes import Ballot


class Ping(Record, frozen=True):
    """Answered with itself, once the worker has found its device."""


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


class Preparation(Record, frozen=True):
    data: Dataset
    layout: Layout
    model_parameters: int
    target_modules: tuple[str, ...]
    transposed: bool  # Whether the layers are GPT-2's Conv1D.
    shape: str
    notes: tuple[str, ...]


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


class Try(Record, frozen=True):
    assignment: Assignment
    held_out_file: str


class Answers(Record, frozen=True):
    prompt: str
    before: str
    after: str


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
