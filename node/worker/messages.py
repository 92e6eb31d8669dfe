"""The requests that a node sends to its worker, and the responses.

A request is named with a verb. Large things travel as paths. A node stores `Finding`, `Prompting`
and `RowSettings`, so their field names and enum values never change.
"""

from collections.abc import Callable
from datetime import date
from enum import StrEnum
from typing import Annotated, Protocol, TypeVar

from msgspec import Meta

from node.data.readers.examples import Columns
from node.store.replay_key import WrappedKey
from protocol.adapter import Layout
from protocol.codec import Record
from protocol.early_stopping import Incentive as Incentive
from protocol.ledger import Commitment
from protocol.rows import Row
from protocol.task import MAX_ROW_TOKENS, Dataset, Spec
from protocol.v2.ballots import RowLosses
from protocol.votes import Ballot


class FindDevice(Record, frozen=True):
    """A request to describe the worker's device. The response is a `Device`."""


class Device(Record, frozen=True):
    """The device that a worker computes on, with its measured speed."""

    name: str
    memory_bytes: int | None  # None for the CPU.
    flops: float  # At float32 matrix products.
    count: int = 1  # Of GPUs, from this one on.
    folds_exactly: bool = True


class ProveExact(Record, frozen=True):
    """A request to test the exact back ends on known answers. The response is `BackendTests`."""


class BackendTest(Record, frozen=True):
    """The result of one exact back end's test on known answers."""

    backend: str
    fault: str | None  # A clause that says why it is not used. None if it passed.


class BackendTests(Record, frozen=True):
    """The tests in the order tried. Exact arithmetic is proved only if the last one passed."""

    tests: tuple[BackendTest, ...]


class Prepare(Record, frozen=True):
    """A request to tokenise a data file into `rows_file`. The response is a `Preparation`."""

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


class RowSettings(Record, frozen=True):
    """How a data file became token rows: all that decides them but the file and the tokenizer."""

    max_length: Annotated[int, Meta(ge=2, le=MAX_ROW_TOKENS)]
    train_on_prompt: bool
    skip_bad_rows: bool
    columns: Columns
    # Some chat templates write the day's date into every row. As `date.toordinal` gives it.
    day: Annotated[int, Meta(ge=1, le=date.max.toordinal())]
    # These two only help to explain why rows differ.
    shape: Annotated[str, Meta(max_length=64)]
    libraries: Annotated[str, Meta(max_length=200)]


class RowSource(Record, frozen=True):
    """Where a job's rows came from. Either secret would let anyone test guesses at them."""

    settings: RowSettings
    salt_key: bytes
    rows_digest: bytes


class Preparation(Record, frozen=True):
    """What planning a job needs to know of its tokenised data and of its adapter."""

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
    source: RowSource | None = None


class PrepareEval(Record, frozen=True):
    """A request to tokenise an `--eval-file`. The response is an `EvalPreparation`."""

    training: Prepare
    eval_file: str
    folder: str  # Gets the rows, in parts.


class EvalPreparation(Record, frozen=True):
    """How many rows an eval file gave, with notes for the user."""

    rows: int
    notes: tuple[str, ...]


class SaveTokenizer(Record, frozen=True):
    """A request to save a model's tokenizer in `folder`. The response is a `Prompting`."""

    model_folder: str
    shape: str
    folder: str


class PromptStyle(StrEnum):
    """How a prompt is laid out: in a chat template, in our plain format, or as bare text."""

    CHAT_TEMPLATE = "chat template"
    PLAIN = "plain"
    TEXT = "text"


class Prompting(Record, frozen=True):
    """How to prompt an adapter, so that a prompt looks like the start of a training row."""

    style: PromptStyle
    before: str  # What surrounds a lone prompt.
    after: str
    takes_turns: bool
    stop_tokens: tuple[int, ...]


class Assignment(Record, frozen=True):
    """A task's spec and its files on this machine, from which training and checking both start."""

    model_folder: str
    spec: Spec
    split_seed: bytes
    start_file: str | None
    adapter_file: str
    # In version 2, if the spec has them.
    start_moments_file: str | None = None
    moments_file: str | None = None


class Train(Record, frozen=True):
    """A request to train a task, or to resume it from its log. The response is a `Commitment`."""

    assignment: Assignment
    rows_file: str
    log_folder: str
    incentive: Incentive | None = None
    devices: int = 1


class StepDone(Record, frozen=True):
    """Progress that is sent during `Train`, once a step is in the log."""

    steps_done: int
    loss: float
    tokens: int


class RebuildRows(Record, frozen=True):
    """A request to make a job's rows again, in `rows_file`. The response is `RebuiltRows`.

    It fails with a `UserError` unless they are the rows that `data` commits to.
    """

    data_file: str
    tokenizer_folder: str
    settings: RowSettings
    wrapped_key: WrappedKey
    data: Dataset
    rows_file: str


class RebuiltRows(Record, frozen=True):
    """The key of the rows' salts, which only the job's own rows unwrap."""

    salt_key: bytes


class Replay(Record, frozen=True):
    """A request to train a task again, up to its first difference. The response is `Replayed`.

    The assignment's spec is the one that was trained, and `StepDone` is sent after each step.
    """

    assignment: Assignment
    rows_file: str
    commitment: Commitment
    step_roots_file: str | None
    moments_hash: bytes | None = None


class Mismatch(StrEnum):
    """How a trainer's commitment differs from a replay of its task."""

    STEP = "step"  # A step's weights or gradient.
    LOG = "log"  # The same, but no step can be named without the steps' roots.
    STOPPED_EARLY = "stopped early"  # At a step that does not diverge.
    PASSED_DIVERGENCE = "passed divergence"  # It went on with a step that diverges.
    ADAPTER = "adapter"  # Though every step is the same.
    MOMENTS = "moments"  # That it handed on, though the adapter is the same.


class Replayed(Record, frozen=True):
    """The end of a task's replay. With no mismatch, its adapter is in the assignment's file."""

    steps_matched: int  # From the task's first. A mismatch at a step is at the next one.
    mismatch: Mismatch | None


class CheckForm(Record, frozen=True):
    """A request to check that a delivered adapter is well formed. The response is a `Finding`."""

    assignment: Assignment


class CheckWork(Record, frozen=True):
    """A request to audit an opening and measure held-out loss. The response is a `Finding`."""

    assignment: Assignment
    commitment: Commitment
    group: int
    seed: bytes
    appeal_seed: bytes | None
    opening_file: str | None
    held_out_file: str | None


class Finding(Record, frozen=True):
    """The outcome of a verifier's check: the ballot to cast, and the reason in words."""

    ballot: Ballot
    detail: str


class CheckDelivery(Record, frozen=True):
    """A request to check a version 2 adapter and its moments. The response is `Checked`."""

    assignment: Assignment
    summary_file: str


class CheckBlocks(Record, frozen=True):
    """A request to fold some blocks through one window. The response is `Checked`."""

    assignment: Assignment
    summary_file: str
    evidence_file: str
    window: int
    blocks: tuple[int, ...]


class CheckStep(Record, frozen=True):
    """A request to recompute one step of a version 2 log. The response is `Checked`."""

    assignment: Assignment
    summary_file: str
    evidence_file: str
    step: int
    jury_seed: bytes | None = None
    stated_witness: int | None = None  # A seat's, to be judged.


class Checked(Record, frozen=True):
    """The result of checking one item. Distances are shares of their bounds."""

    distance: float = 0.0  # Of the trainer's work.
    fault: str = ""  # What to say if that is too far.
    witness: int = 0
    jury_witness: int = 0
    stated_distance: float = 0.0


class MeasureRows(Record, frozen=True):
    """A request for some held-out rows' losses. The response is `MeasuredRows`."""

    assignment: Assignment
    held_out_file: str
    positions: tuple[int, ...]
    stated: RowLosses | None = None  # A seat's, for the only row, to be judged.


class MeasuredRows(Record, frozen=True):
    """Each row's losses, and how far the stated ones are from them, as a share of the bound."""

    rows: tuple[RowLosses, ...]
    stated_distance: float = 0.0


class GenerateSample(Record, frozen=True):
    """A request to answer one held-out prompt. The response is a `SampleAnswers`."""

    assignment: Assignment
    held_out_file: str


class SampleAnswers(Record, frozen=True):
    """A held-out prompt, and the model's answers to it before and after training."""

    prompt: str
    before: str
    after: str


class Evaluate(Record, frozen=True):
    """A request for some rows' loss before and after training. The response is `SummedLosses`."""

    assignment: Assignment
    rows_file: str  # Holds `EvalRows`.


class EvalRows(Record, frozen=True):
    """The content of a file of token rows to evaluate."""

    rows: tuple[Row, ...]


class SummedLosses(Record, frozen=True):
    """The loss before and after training, summed over the labelled tokens of some rows."""

    rows: int
    labels: int
    before: float
    after: float


class AdapterOnBase(Record, frozen=True):
    """The folders of any PEFT LoRA adapter, not only a job's, and of its base and tokenizer."""

    adapter_folder: str
    model_folder: str
    tokenizer_folder: str
    shape: str | None = None  # Of the training rows, if the folder records it.


class Merge(Record, frozen=True):
    """A request to merge an adapter into its base, in `out_folder`. The response is `Merged`."""

    source: AdapterOnBase
    out_folder: str
    dtype: str


class Merged(Record, frozen=True):
    """A merged model's size, and how far its logits are from those of the base with the adapter."""

    parameters: int
    untied: bool
    max_logit_error: float
    prompting: Prompting | None


class OpenChat(Record, frozen=True):
    """A request to load an adapter and its base for chat. The response is a `Prompting`."""

    source: AdapterOnBase


class GenerateReply(Record, frozen=True):
    """A request for the model's next turn in a chat. The response is a `Reply`."""

    source: AdapterOnBase
    with_adapter: bool
    system: str | None
    turns: tuple[str, ...]  # The user's and the model's, alternating. The user's is last.
    max_tokens: int
    temperature: float
    seed: int


class Reply(Record, frozen=True):
    """The model's turn in a chat. `has_ended` is false if the token limit cut it short."""

    prompt: str  # As the model saw it.
    text: str
    has_ended: bool


class Failure(Record, frozen=True):
    """The response to a request that raised an error."""

    error_type: str
    message: str
    data_file: str | None = None  # The file at fault, if it was a `DataFileError`.
    needs_restart: bool = False  # Whether the process may fail every later request too.


class Packet(Record, frozen=True):
    """A message on the pipe: the name of its class in this module, and its encoding."""

    kind: str
    body: bytes


R = TypeVar("R", bound=Record)


class Worker(Protocol):
    """Runs requests that need a model, without blocking the node."""

    async def run(
        self,
        request: Record,
        response_type: type[R],
        on_step: Callable[[StepDone], None] | None = None,
    ) -> R:
        """Run one request at a time. Cancelling abandons the request and frees the machine."""
