"""What a task is: the spec that peers exchange, and the terms that the chain enforces."""

from enum import StrEnum
from typing import Annotated, Literal

import msgspec
from eth_abi.abi import encode as abi_encode
from eth_utils.crypto import keccak
from msgspec import Meta

from protocol.codec import Address, Count, Hash, Record, Wei, encode
from protocol.hashing import content_hash, digest
from protocol.model import ModelPin, pool_id
from protocol.rules import MAX_GROUPS
from protocol.v2.rules import MAX_SEATS

MAX_ROWS = 2_000_000
MAX_ROW_TOKENS = 131_072
MAX_STEPS = 1_000_000
MAX_SHARDS = 64
NANO = 10**9  # A chosen learning rate goes on chain, in billionths.
_Steps = Annotated[int, Meta(ge=1, le=MAX_STEPS)]
_Seats = Annotated[int, Meta(ge=1, le=MAX_SEATS)]
_Nano = Annotated[int, Meta(ge=1, le=10 * NANO)]
# No regular expression fits this, so PEFT takes each name literally.
_ModuleName = Annotated[str, Meta(pattern=r"(?a)^\w[\w.]{0,127}\Z")]


class Precision(StrEnum):
    """The number format that the model computes in."""

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    EXACT = "exact"


class AuditMode(StrEnum):
    """How much of the training verifiers recompute."""

    SAMPLE = "sample"
    FULL = "full"
    NONE = "none"


class Schedule(StrEnum):
    """How the learning rate changes after warm-up."""

    COSINE = "cosine"
    LINEAR = "linear"
    CONSTANT = "constant"


class Recipe(Record, frozen=True):
    """Every hyper-parameter, resolved. None takes its value from a default, which could change."""

    OMITTED_FROM_JSON = ("arithmetic",)

    rank: Annotated[int, Meta(ge=1, le=512)]
    alpha: Annotated[float, Meta(gt=0, le=1e4)]
    target_modules: Annotated[tuple[_ModuleName, ...], Meta(min_length=1, max_length=64)]
    learning_rate: Annotated[float, Meta(gt=0, le=10)]
    schedule: Schedule
    warmup_steps: Annotated[int, Meta(ge=0, le=MAX_STEPS)]
    total_steps: _Steps
    batch_size: Annotated[int, Meta(ge=1, le=4096)]
    clip_norm: Annotated[float, Meta(gt=0, le=1e6)]
    weight_decay: Annotated[float, Meta(ge=0, le=0.1)]
    beta1: Annotated[float, Meta(ge=0, le=0.999)]
    beta2: Annotated[float, Meta(ge=0.5, le=0.99999)]
    epsilon: Annotated[float, Meta(ge=1e-12, le=1e-2)]
    precision: Precision
    seed: Count
    # The name and version of the exact arithmetic, such as "exact-1". None in other precisions.
    arithmetic: Annotated[str, Meta(pattern=r"(?a)^[\w-]{1,32}\Z")] | None = None

    def __post_init__(self) -> None:
        if (self.precision == Precision.EXACT) != (self.arithmetic is not None):
            raise ValueError("an exact recipe names its arithmetic, and no other recipe does")


class Dataset(Record, frozen=True):
    """All that is public about a job's rows."""

    root: Hash
    groups_hash: Hash  # Of the list that says how many consecutive rows share each prompt.
    rows: Annotated[int, Meta(ge=2, le=MAX_ROWS)]
    tokens: Annotated[int, Meta(ge=4, le=2**32)]
    longest_row: Annotated[int, Meta(ge=2, le=MAX_ROW_TOKENS)]


class Audit(Record, frozen=True):
    """How many of a task's steps are recomputed, and by how many groups of verifiers."""

    OMITTED_FROM_JSON = ("shares", "copies", "window_steps")

    mode: AuditMode
    steps: Count  # How many are checked, over all groups.
    groups: Annotated[int, Meta(ge=1, le=MAX_GROUPS)]
    # Version 2 has one group, whose seats check different steps.
    shares: _Seats | None = None
    copies: _Seats | None = None  # How many shares each sampled step and block goes to.
    window_steps: _Steps | None = None  # The log is committed in windows of so many steps.


class Bounds(Record, frozen=True):
    """The limits on a trainer's choice in an open recipe. The most steps are the spec's own."""

    min_steps: _Steps
    min_rate_nano: _Nano
    max_rate_nano: _Nano


class Shard(Record, frozen=True):
    """One of `count` equal parts of the training rows."""

    index: Annotated[int, Meta(ge=0, lt=MAX_SHARDS)]
    count: Annotated[int, Meta(ge=2, le=MAX_SHARDS)]


class Origin(Record, frozen=True):
    """An earlier task on the same rows, whose held-out rows and order this one keeps."""

    task: Hash
    body_hash: Hash  # Of its spec. With the rows, it gives the hash that is on chain.


class StartMoments(Record, frozen=True):
    """The optimiser's moments that a task takes over from an earlier one of its job."""

    hash: Hash
    steps: _Steps  # How many gradients they have taken in.


class Spec(Record, frozen=True):
    """All that decides a task's result: the model, the data, the recipe and the steps."""

    OMITTED_FROM_JSON = ("start_moments", "gives_moments")

    version: Literal[1, 2]  # That of its market.
    model: ModelPin
    model_parameters: Count
    adapter_parameters: Annotated[int, Meta(ge=1, le=2**30)]
    layout_hash: Hash
    data: Dataset
    recipe: Recipe
    steps: _Steps
    audit: Audit
    # A task that continues a job says where in the schedule it starts, and from which adapter.
    first_step: Annotated[int, Meta(ge=0, le=MAX_STEPS)] = 0
    start_adapter: Hash | None = None
    bounds: Bounds | None = None  # None for a pinned recipe.
    origin: Origin | None = None
    shard: Shard | None = None
    skipped_rows: Annotated[int, Meta(ge=0, lt=2**48)] = 0  # Of the order: earlier jobs' share.
    # These give the tasks of two equal jobs, and the one that replaces a failure, ids of their own.
    job: Count = 0
    reposts: Count = 0
    # Only in version 2.
    start_moments: StartMoments | None = None
    gives_moments: bool | None = None  # True if a later task needs them.

    def __post_init__(self) -> None:
        if self.first_step + self.steps > self.recipe.total_steps:
            raise ValueError("the steps run past the schedule")
        if self.data.tokens > self.data.rows * self.data.longest_row:
            raise ValueError("more tokens than the rows can hold")
        audit = self.audit
        consistent = {
            AuditMode.NONE: audit.steps == 0 and audit.groups == 1,
            AuditMode.SAMPLE: 1 <= audit.steps <= self.steps and audit.groups == 1,
            AuditMode.FULL: audit.groups <= audit.steps == self.steps,
        }
        if not consistent[audit.mode]:
            raise ValueError("the audit does not fit the steps")
        if not audit.groups <= self.base_steps <= self.steps:
            raise ValueError("the fewest steps are more than the most, or fewer than the groups")
        if self.bounds and self.bounds.min_rate_nano > self.bounds.max_rate_nano:
            raise ValueError("the lowest learning rate is above the highest")
        if self.shard and not self.shard.index < self.shard.count <= max_shards(self.data):
            raise ValueError("the rows have no such shard")
        self._check_version()

    def _check_version(self) -> None:
        audit = self.audit
        dealing = (audit.shares, audit.copies, audit.window_steps)
        if self.version == 1:
            if any(x is not None for x in (*dealing, self.start_moments, self.gives_moments)):
                raise ValueError("version 1 has no shares, windows or moments")
        elif None in dealing or audit.groups != 1 or self.copies > self.shares:
            raise ValueError("the shares, copies and windows do not fit version 2")
        if self.moment_steps > self.first_step:
            raise ValueError("the moments are of more steps than came before")

    @property
    def shares(self) -> int:
        return self.audit.shares or 1

    @property
    def copies(self) -> int:
        return self.audit.copies or 1

    @property
    def window_steps(self) -> int:
        return self.audit.window_steps or self.steps

    @property
    def moment_steps(self) -> int:
        return self.start_moments.steps if self.start_moments else 0

    @property
    def base_steps(self) -> int:
        """The steps that a bid pays for. In an open recipe, any more are for the bonus."""
        return self.bounds.min_steps if self.bounds else self.steps

    @property
    def pool(self) -> bytes:
        """The id of the pool that its verifiers are drawn from."""
        return pool_id(self.model.id, self.recipe.arithmetic)

    @property
    def body_hash(self) -> bytes:
        return content_hash(encode(self))

    @property
    def hash(self) -> bytes:
        return spec_hash(self.data, self.body_hash)


def spec_hash(data: Dataset, body_hash: bytes) -> bytes:
    """Return the hash of a spec that goes on chain.

    The rows are hashed apart, so a later task can show which ones this one committed to.
    """
    return digest("spec", encode(data), body_hash)


def max_shards(data: Dataset) -> int:
    """Return the most trainers that can share these rows.

    However the held-out rows fall, at least half of the rows are left to train on.
    """
    return min(MAX_SHARDS, data.rows // 2)


class Terms(Record, frozen=True):
    """What the chain enforces of a task: its budget, fees, bonus and deadlines.

    It is the contracts' struct of the same name, in its order.
    """

    requester: Address
    pool: Hash
    spec_hash: Hash
    budget_wei: Wei
    fee_wei: Wei  # For each verifier.
    bonus_ppm: Count
    min_gain_ppm: Count
    target_gain_ppm: Count
    steps: Count
    base_steps: Count
    groups: Count
    audited: bool
    half_precision: bool
    train_s: Count
    check_s: Count
    appeal_s: Count


_TERMS_ABI = f"(address,bytes32,bytes32,{'uint256,' * 8}bool,bool,uint256,uint256,uint256)"


def task_id(chain_id: int, market: str, terms: Terms) -> bytes:
    """Return the id that the Market contract gives to a task with these terms."""
    values = [chain_id, market, msgspec.structs.astuple(terms)]
    return keccak(abi_encode(["uint256", "address", _TERMS_ABI], values))
