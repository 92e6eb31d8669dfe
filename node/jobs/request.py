"""What a user asks for. The defaults here are the command line's."""

from enum import StrEnum
from typing import Annotated, Any

from msgspec import Meta

from node.data.readers.examples import Columns
from protocol.codec import Record, Wei
from protocol.job_plan import MAX_TASKS
from protocol.task import MAX_SHARDS, MAX_STEPS, AuditMode, Schedule
from protocol.v2.rules import MAX_SEATS

MAX_ATTEMPTS = 32
USUAL_RATE = 2e-4
HIGHEST_USUAL_RATE = 1e-3
SHAPE_IS_THE_ADAPTERS = (
    "The adapter of --from sets the rank, alpha and target modules. Leave them out."
)
_Rate = Annotated[float, Meta(ge=1e-9, le=10)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Peers = Annotated[tuple[str, ...], Meta(max_length=256)]
_Steps = Annotated[int, Meta(ge=1, le=MAX_STEPS)]


class PrecisionChoice(StrEnum):
    """The precision that a user asks for: one of a recipe's, or the best that can be had."""

    AUTO = "auto"  # Exact where the model and the network allow it, and otherwise float32.
    EXACT = "exact"
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


class JobRequest(Record, frozen=True):
    """The settings of a job, as a user gives them."""

    data_file: str
    model: str  # May be empty with a start adapter, which names its own.
    budget_wei: Wei | None = None
    steps: _Steps | None = None
    epochs: Annotated[float, Meta(gt=0, le=1000)] = 1.0
    rank: Annotated[int, Meta(ge=1, le=512)] = 16
    alpha: float = 32.0
    target_modules: tuple[str, ...] = ()
    learning_rate: float | None = None
    schedule: Schedule = Schedule.COSINE
    warmup_steps: int | None = None
    batch_size: Annotated[int, Meta(ge=1)] = 8
    clip_norm: float = 1.0
    weight_decay: float = 0.0
    # Stored requests rely on this default. A new one gets AUTO, from `with_new_defaults`.
    precision: PrecisionChoice = PrecisionChoice.FLOAT32
    seed: int | None = (
        None  # None draws one, so that no earlier adapter starts where this one does.
    )
    max_length: Annotated[int, Meta(ge=2)] | None = None
    train_on_prompt: bool = False
    skip_bad_rows: bool = False
    prompt_column: str | None = None
    completion_column: str | None = None
    text_column: str | None = None
    eval_file: str | None = None  # Reported on, and never sent or priced.
    start_adapter: str | None = None  # A PEFT folder. It sets the rank, alpha and layers.
    trainers: Annotated[int, Meta(ge=1, le=MAX_SHARDS)] = 1  # The steps are each one's.
    rounds: Annotated[int, Meta(ge=1, le=MAX_TASKS)] | None = None
    max_log_gb: Annotated[float, Meta(gt=0, le=1e6)] = 20.0  # Of a trainer's disk, for one task.
    audit: AuditMode | None = None
    audit_steps: _Steps | None = None
    recheck: bool = False
    # Any of these four opens the recipe. Its steps, or epochs, are then the most.
    open_recipe: bool = False
    min_steps: _Steps | None = None
    min_learning_rate: _Rate | None = None
    max_learning_rate: _Rate | None = None
    bonus: Annotated[float, Meta(ge=0, le=20)] | None = None  # As a share of the bid.
    min_gain: _Share = 0.01
    target_gain: _Share = 0.1
    attempts: Annotated[int, Meta(ge=1, le=MAX_ATTEMPTS)] = 10
    allowed_trainers: _Peers = ()  # Empty for anyone.
    denied_trainers: _Peers = ()
    audit_copies: Annotated[int, Meta(ge=1, le=MAX_SEATS)] | None = None  # Seats for each step.

    @property
    def columns(self) -> Columns:
        return Columns(self.prompt_column, self.completion_column, self.text_column)

    @property
    def peak_rate(self) -> float:
        """The peak learning rate. Its default grows with the trainers, who take fewer steps."""
        if self.learning_rate is not None:
            return self.learning_rate
        return min(USUAL_RATE * self.trainers, HIGHEST_USUAL_RATE)

    @property
    def audit_mode(self) -> AuditMode:
        """The audit. Several trainers get the full one by default, as no other stops poisoning."""
        return self.audit or (AuditMode.FULL if self.trainers > 1 else AuditMode.SAMPLE)

    @property
    def is_open(self) -> bool:
        bounds = (self.min_steps, self.min_learning_rate, self.max_learning_rate)
        return self.open_recipe or any(bound is not None for bound in bounds)


def with_new_defaults(given: Any) -> Any:
    """Complete the JSON of a new request with the defaults that a stored one does not have."""
    return {"precision": PrecisionChoice.AUTO.value} | given if isinstance(given, dict) else given
