"""The receipt: all that is needed to check a result and explain its payments later."""

import json
from collections.abc import Collection, Mapping
from typing import Annotated, Literal, Self

from eth_utils.address import is_checksum_address
from msgspec import Meta
from msgspec.structs import asdict, replace

from protocol import market
from protocol.codec import Address, Count, Hash, Record, encode
from protocol.errors import PeerError, PeertuneError
from protocol.hashing import content_hash, digest
from protocol.identity import Identity, Keys, is_signed, network_id
from protocol.job_history import AnyTaskReceipt, JobHistory, TaskReceiptV2
from protocol.job_history import TaskReceipt as TaskReceipt
from protocol.job_plan import MAX_TASKS, JobPlan, Round
from protocol.jsonform import from_json, to_json
from protocol.messages import Report, unseal
from protocol.open_recipe import as_trained
from protocol.rules import Rules
from protocol.task import Origin, StartMoments
from protocol.v1.pay import mismatch
from protocol.v1.settlement import fault_in_settlement
from protocol.v2 import pay as pay_v2
from protocol.v2 import settlement as settlement_v2
from protocol.v2.log import closing_root, committed_spec
from protocol.v2.messages import ShareReport
from protocol.v2.rules import RulesV2
from protocol.v2.state import TaskV2
from protocol.versions import AnyRules, AnyTask
from protocol.votes import Verdict, majority

ADAPTER_FILE = "adapter_model.safetensors"
CONFIG_FILE = "adapter_config.json"
CARD_FILE = "README.md"
METRICS_FILE = "metrics.json"
RECEIPT_FILE = "receipt.json"
CONTRIBUTIONS_FOLDER = "contributions"
# Only a replay reads these two, so a result is whole without them.
REPLAY_FILE = "replay.json"
REPLAY_START_FILE = "replay_start.enc"
REPLAY_FILES = (REPLAY_FILE, REPLAY_START_FILE)


class ReceiptError(PeertuneError):
    """A receipt, or a file that it covers, is not what it should be."""


class ChainReference(Record, frozen=True):
    """The chain and the contract on which a job's tasks were settled."""

    chain_id: Count
    market: Address
    deploy_block: Count
    deploy_block_hash: Hash
    local_rpc: str | None  # Only a loopback endpoint is named: others may hold a secret.

    @property
    def network_id(self) -> bytes:
        return network_id(self.chain_id, self.market, self.deploy_block_hash)


class FileHash(Record, frozen=True):
    """The name and hash of a file that a receipt covers."""

    name: Annotated[str, Meta(pattern=r"(?a)^\w[\w.-]{0,127}\Z")]
    blake3: Hash


class _Signed(Record, frozen=True):
    """A record whose last field is its requester's `signature` over the others."""

    def signed(self, keys: Keys) -> Self:
        return replace(self, signature=keys.sign(self._statement()))

    def is_signed_by(self, peer_key: bytes) -> bool:
        return is_signed(peer_key, self._statement(), asdict(self)["signature"])

    def _statement(self) -> bytes:
        return digest("receipt", encode(replace(self, signature=b"")))

    def to_bytes(self) -> bytes:
        return json.dumps(to_json(self), indent=1).encode() + b"\n"


class Receipt(_Signed, frozen=True):
    """The signed record of a job that is saved as `receipt.json`, beside its adapter."""

    version: Literal[1]
    chain: ChainReference
    rules: Rules
    course: JobPlan  # The name is part of the format.
    tasks: Annotated[tuple[TaskReceipt, ...], Meta(min_length=1)]  # In the order of posting.
    rounds: Annotated[tuple[Round, ...], Meta(max_length=MAX_TASKS)]  # The last gave the adapter.
    identities: tuple[Identity, ...]
    files: Annotated[tuple[FileHash, ...], Meta(max_length=64)]
    signature: bytes = b""  # The requester's, over all of the above.

    @property
    def history(self) -> JobHistory:
        return JobHistory(self.course, self.tasks, self.rounds)


class ReceiptV2(_Signed, frozen=True):
    """The same for a job on a version 2 network."""

    version: Literal[2]
    chain: ChainReference
    rules: RulesV2
    course: JobPlan
    tasks: Annotated[tuple[TaskReceiptV2, ...], Meta(min_length=1)]
    rounds: Annotated[tuple[Round, ...], Meta(max_length=MAX_TASKS)]
    identities: tuple[Identity, ...]
    files: Annotated[tuple[FileHash, ...], Meta(max_length=64)]
    signature: bytes = b""

    @property
    def history(self) -> JobHistory:
        return JobHistory(self.course, self.tasks, self.rounds)


AnyReceipt = Receipt | ReceiptV2
AnyReport = Report | ShareReport


def parse_receipt(document: object, data: bytes) -> AnyReceipt:
    """Build the receipt from `document`, the JSON in `data`, and refuse one that was edited."""
    version = 2 if isinstance(document, dict) and document.get("version") == 2 else 1
    try:
        receipt = from_json(document, ReceiptV2) if version == 2 else from_json(document, Receipt)
    except ValueError as error:
        raise ReceiptError(f"{RECEIPT_FILE} is not a version {version} receipt: {error}") from error
    if receipt.to_bytes() != data:
        raise ReceiptError(f"{RECEIPT_FILE} has been edited or reformatted")
    return receipt


def check_receipt(
    receipt: AnyReceipt, files: Mapping[str, bytes], may_differ: Collection[str] = ()
) -> None:
    """Check all of a receipt but its merges and the chain's record, or raise `ReceiptError`.

    `files` holds those of the covered files that exist.
    """
    _check_signer(receipt)
    for part in receipt.tasks:
        _check_task(receipt, part)
        signed_votes(receipt, part)
    _check_against_plan(receipt)
    _check_rounds(receipt.history)
    _check_files(receipt, files, may_differ)


def _check_signer(receipt: AnyReceipt) -> None:
    network, identities = receipt.chain.network_id, receipt.identities
    keys = {each.address: each.peer_key for each in identities}
    _require(len(set(keys.values())) == len(identities), "an address or a key is listed twice")
    requesters = {part.state.terms.requester for part in receipt.tasks}
    _require(len(requesters) == 1, "the tasks are not all one requester's")
    key = keys.get(requesters.pop())
    signed = key is not None and receipt.is_signed_by(key)
    _require(signed, "the requester's signature does not match: the receipt was changed")
    parties = {address for part in receipt.tasks for address in _parties(part.state)}
    _require(parties >= keys.keys(), "an identity belongs to nobody in the task")
    _require(
        all(each.is_proven(network) for each in identities),
        "a peer key is not proven to belong to its address",
    )


def _parties(task: AnyTask) -> list[str | None]:
    return [task.terms.requester, task.trainer, *task.verifiers]


def _check_task(receipt: AnyReceipt, part: AnyTaskReceipt) -> None:
    task, chain, rules = part.state, receipt.chain, receipt.rules
    _require(is_checksum_address(chain.market), "the market's address is mistyped")
    _require(
        task.id == market.task_id(chain.chain_id, chain.market, task.terms),
        "the terms were changed",
    )
    _require(part.spec.hash == task.terms.spec_hash, "the spec is not the one that was paid for")
    if isinstance(task, TaskV2):
        assert isinstance(rules, RulesV2)
        fault = pay_v2.mismatch(task.terms, part.spec) or settlement_v2.fault_in_settlement(
            task, rules
        )
    else:
        assert isinstance(rules, Rules)
        fault = mismatch(task.terms, part.spec) or fault_in_settlement(task, rules)
    if fault:
        raise ReceiptError(fault)
    if task.outcome == Verdict.ACCEPTED and task.commitment is not None:
        try:
            as_trained(part.spec, task.commitment)
            if isinstance(task, TaskV2):
                committed_spec(part.spec, task)
        except PeerError as error:
            raise ReceiptError(str(error)) from error


def handed_on(part: AnyTaskReceipt | None) -> StartMoments | None:
    """Return the moments that a task committed to, if its part of the receipt shows them."""
    if not isinstance(part, TaskReceiptV2) or part.state.commitment is None:
        return None
    if part.last_window_root is None or part.moments_hash is None or not part.steps_done:
        return None
    if closing_root(part.last_window_root, part.moments_hash) != part.state.commitment.log_root:
        return None
    return StartMoments(part.moments_hash, part.spec.moment_steps + part.steps_done)


def _check_against_plan(receipt: AnyReceipt) -> None:
    """Check that each task is the plan's for its slot, and starts from the last round's adapter."""
    plan, history = receipt.course, receipt.history
    starts = [None, *(each.adapter for each in receipt.rounds)]
    origins = {x.spec.origin or Origin(x.state.id, x.spec.body_hash) for x in receipt.tasks}
    _require(len(origins) == 1, "its tasks do not all hold out the same rows")
    for part in receipt.tasks:
        round_, shard = slot = plan.slot_of(part.spec)
        is_inside = round_ < min(plan.rounds, len(starts)) and shard < plan.trainers
        _require(is_inside, "a task has no place in the job")
        in_slot = history.tasks_in(slot)
        moments = part.spec.start_moments
        _require(
            moments in (None, handed_on(history.last_used(slot))),
            f"a task of round {round_ + 1} starts from moments that no earlier task gave",
        )
        planned = plan.task_spec(*slot, starts[round_], part.spec.origin, moments)
        _require(
            replace(part.spec, reposts=0) == planned,
            f"a task of round {round_ + 1} does not carry on from where the job stood",
        )
        at = next(at for at, each in enumerate(in_slot) if each is part)
        failed = part.state.commitment is not None and part.state.outcome != Verdict.ACCEPTED
        _require(
            part.spec.reposts == at and (failed or part is in_slot[-1]),
            "an earlier task is not a failed try at the same job",
        )


def _check_rounds(history: JobHistory) -> None:
    plan = history.plan
    _require(len(history.rounds) <= plan.rounds, "it has more rounds than the job")
    for number, round_ in enumerate(history.rounds):
        used, name = history.used(number), f"round {number + 1}"
        slots = [plan.slot_of(part.spec) for part in used]
        is_in_order = len(used) == len(round_.tasks) and slots == sorted(set(slots))
        is_this_round = {slot.round for slot in slots} == {number}
        _require(is_in_order and is_this_round, f"{name} lists other tasks")
        is_accepted = all(part.state.outcome == Verdict.ACCEPTED for part in used)
        _require(is_accepted, f"{name} uses a task that was not accepted")
        may_diverge = plan.trainers == 1 and number == len(history.rounds) - 1
        is_whole = may_diverge or not any(part.state.has_diverged for part in used)
        _require(is_whole, f"{name} uses a task that diverged")
        commitment = used[0].state.commitment
        is_own = commitment is not None and commitment.adapter_hash == round_.adapter
        _require(is_own or len(used) > 1, f"{name} does not end with the adapter that was checked")


def contribution_file(round_: int, shard: int) -> str:
    return f"{CONTRIBUTIONS_FOLDER}/round-{round_ + 1}-shard-{shard + 1}.safetensors"


def _check_files(
    receipt: AnyReceipt, files: Mapping[str, bytes], may_differ: Collection[str]
) -> None:
    if receipt.rounds:
        audited = FileHash(ADAPTER_FILE, receipt.rounds[-1].adapter)
        _require(audited in receipt.files, f"{ADAPTER_FILE} is not the adapter that was checked")
        _require(CONFIG_FILE in (file.name for file in receipt.files), f"{CONFIG_FILE} is left out")
    else:
        _require(not receipt.files, "it covers files, but no adapter was accepted")
    for file in (file for file in receipt.files if file.name not in may_differ):
        _require(file.name in files, f"{file.name} is missing")
        _require(content_hash(files[file.name]) == file.blake3, f"{file.name} has been changed")


def report_kind(task: AnyTask) -> type[AnyReport]:
    return ShareReport if isinstance(task, TaskV2) else Report


def signed_votes(receipt: AnyReceipt, part: AnyTaskReceipt) -> dict[tuple[int, str], AnyReport]:
    """Check and return the signed report of each seat that gave one, by group and address."""
    task, network, found = part.state, receipt.chain.network_id, {}
    identities = {each.peer_key: each for each in receipt.identities}
    for sealed in part.reports:
        try:
            signer, report = unseal(sealed, report_kind(task), network)
            assert isinstance(report, Report | ShareReport)
        except PeerError as error:
            raise ReceiptError(f"a vote's signature does not hold: {error}") from error
        voter = identities.get(signer)
        if voter is None or not voter.is_proven(network):
            raise ReceiptError("a vote is signed by a key that no verifier has proven")
        faithful = is_faithful(report, task, voter.address)
        _require(faithful, "a signed vote differs from the vote counted")
        _require((report.group, voter.address) not in found, "a signed vote is listed twice")
        found[report.group, voter.address] = report
    return found


def voters(task: AnyTask) -> list[tuple[int, str]]:
    """List the group or share, and the holder, of each seat whose vote counts."""
    if isinstance(task, TaskV2):
        shares = enumerate(task.check.shares if task.check else ())
        return [(at, x.holder) for at, x in shares if x.holder and x.ballot]
    groups = enumerate(task.checks)
    return [(at, x.holder) for at, check in groups for x in check.seats if x.ballot is not None]


def has_signed_verdict(
    task: AnyTask, signed: Mapping[tuple[int, str], AnyReport], rules: AnyRules
) -> bool:
    """Whether the signed votes alone accept the task: in each group, or most of its shares."""
    if isinstance(task, TaskV2):
        passed = task.check.passed if task.check else {}
        return 2 * sum(share in passed for share, _ in signed) > task.terms.seats
    ballots = [(at, x.ballot) for (at, _), x in signed.items() if isinstance(x, Report)]
    return all(
        majority([ballot for at, ballot in ballots if at == group], rules.min_seats)
        == Verdict.ACCEPTED
        for group in range(len(task.checks))
    )


def is_faithful(report: AnyReport, task: AnyTask, address: str) -> bool:
    """Whether the report says what `address` revealed on this task."""
    if isinstance(task, TaskV2):
        return isinstance(report, ShareReport) and report.is_faithful(task, address)
    assert isinstance(report, Report)
    if report.task != task.id or task.commitment is None or report.group >= len(task.checks):
        return False
    votes = [(seat.holder, seat.ballot) for seat in task.checks[report.group].seats]
    return report.commitment == task.commitment and (address, report.ballot) in votes


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ReceiptError(fault)
