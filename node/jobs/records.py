"""A job, in its four parts: what was asked, what was quoted, how far it is, and how it ended."""

from enum import StrEnum
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from node.store.replay_key import WrappedKey
from node.worker.messages import Prompting, RowSettings
from protocol.codec import Hash, Record, TaggedRecord, Wei
from protocol.job_plan import JobPlan, Round, Slot
from protocol.pay import Reward
from protocol.reputation import Score
from protocol.task import Spec, Terms
from protocol.v2.terms import TermsV2


class JobState(StrEnum):
    """Where a job is in its life."""

    QUOTED = "quoted"  # Priced, and nothing spent.
    RUNNING = "running"
    CANCELLING = "cancelling"
    FINISHED = "finished"  # Settled on chain, with the receipt and any adapter in the home.
    ABANDONED = "abandoned"  # Ended before anything was posted.


class Posting(Record, frozen=True):
    """One task of a job, as it is put on chain. It is saved before it is sent."""

    spec: Spec
    terms: Terms
    task: Hash
    number: int  # Among the job's postings.
    made_at: int  # In chain time.


class PostingV2(Record, frozen=True):
    """The same on a version 2 network."""

    spec: Spec
    terms: TermsV2
    task: Hash
    number: int
    made_at: int


AnyPosting = Posting | PostingV2


class Evaluation(Record, frozen=True):
    """The loss per labelled token on some rows, as this node measured it."""

    rows: int
    loss_before: float
    loss_after: float


class JobOptions(Record, frozen=True):
    """What the user asked for, beyond what the plan holds. It never changes."""

    data_file: str
    model_folder: str
    recheck: bool
    attempts: int
    allowed_trainers: tuple[str, ...] = ()
    denied_trainers: tuple[str, ...] = ()


class ReplayInputs(Record, frozen=True):
    """What makes an exact job's rows again from their data file. `salt_key` stays in the home."""

    settings: RowSettings
    salt_key: Hash
    wrapped_key: WrappedKey


class JobQuote(Record, frozen=True):
    """What preparing and pricing the job found. It never changes."""

    plan: JobPlan
    reward: Reward
    budget_wei: Wei
    shape: str
    notes: tuple[str, ...] = ()
    transposed: bool = False
    check_turns: int = 1  # How many of a round's checks each verifier is given time for.
    prompting: Prompting | None = None
    eval_rows: int = 0  # Of the user's own --eval-file.
    replay: ReplayInputs | None = None  # For an exact job.
    why_precision: str | None = None  # A clause. The first release's jobs have none.
    base_fee_wei: Wei = 0  # The price of gas that a version 2 job's fees were estimated at.


class JobProgress(Struct, frozen=True):
    """How far a job has come: the only part that changes while it runs."""

    state: JobState = JobState.QUOTED
    postings: tuple[AnyPosting, ...] = ()
    rounds: tuple[Round, ...] = ()
    was_cancelled: bool = False
    why_stopped: str | None = None  # Set once no more rounds will begin, though some are left.


class JobResult(Record, frozen=True):
    """What this node measured at the job's end. It is set once."""

    gas_used: int | None = None
    evaluation: Evaluation | None = None
    why_not_evaluated: str | None = None
    merged_held_out: Evaluation | None = None  # No verifier sees a last round's merged adapter.


class Job(Struct, frozen=True):
    """One fine-tuning run that a user pays for, as it stood when it was read."""

    id: str
    created_at: int
    options: JobOptions
    quote: JobQuote
    progress: JobProgress = JobProgress()
    result: JobResult = JobResult()

    @property
    def plan(self) -> JobPlan:
        return self.quote.plan

    @property
    def spec(self) -> Spec:
        return self.plan.whole

    @property
    def state(self) -> JobState:
        return self.progress.state

    @property
    def postings(self) -> tuple[AnyPosting, ...]:
        return self.progress.postings

    @property
    def rounds(self) -> tuple[Round, ...]:
        return self.progress.rounds

    @property
    def is_live(self) -> bool:
        return self.state in (JobState.RUNNING, JobState.CANCELLING)

    def postings_in(self, slot: Slot) -> list[AnyPosting]:
        return [each for each in self.postings if self.plan.slot_of(each.spec) == slot]

    def is_closed(self, round_: int) -> bool:
        return round_ < len(self.rounds) or self.progress.why_stopped is not None

    def with_progress(self, **changes: Any) -> "Job":
        return replace(self, progress=replace(self.progress, **changes))


class TrainerChoice(TaggedRecord, frozen=True):
    """What was known when a trainer was chosen, kept so that the choice can be explained."""

    TAG = "Choice"

    task: Hash
    attempt: int
    trainer: str
    price_wei: int
    successes: float
    failures: float
    work_per_s: float | None
    is_hearsay: bool
    load: int
    is_trial: bool
    bids: int
    proven_bids: int
    cheapest_wei: int
    holds_shard: bool = False

    @property
    def score(self) -> Score:
        return Score(self.successes, self.failures, self.work_per_s, self.is_hearsay)
