"""Check a result folder against its receipt, and the receipt against the chain."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from bootstrap.network_file import read_network_file
from contracts.binding import decode_event
from contracts.binding_v2 import ContractsV2
from contracts.rpc import ChainError, is_loopback
from node.chain.reader import ChainReader
from node.chain.state import ChainState
from node.common.summaries import Json, Reports, trained_spec
from node.jobs.outcome import summarise_audit, summarise_outcome
from node.results.metrics import held_out_losses
from node.results.read import (
    check_nothing_added,
    read_contribution,
    read_covered_files,
    read_receipt,
)
from node.results.replay_files import ReplayFile, parse_replay_file, why_not_replayable
from node.store.home import Home
from protocol import audit_claims
from protocol.adapter import MalformedAdapterError
from protocol.adapter_config import fits_spec
from protocol.bounded_json import parse_json
from protocol.errors import PeerError
from protocol.hashing import content_hash
from protocol.job_history import AnyTaskReceipt, JobHistory, TaskReceiptV2
from protocol.jsonform import to_json
from protocol.merge import merge_files
from protocol.receipt import (
    CONFIG_FILE,
    METRICS_FILE,
    REPLAY_FILE,
    REPLAY_FILES,
    AnyReceipt,
    ReceiptError,
    ReceiptV2,
    check_receipt,
    has_signed_verdict,
    signed_votes,
    voters,
)
from protocol.rows import split_block
from protocol.task import Spec
from protocol.v2.collusion import collusion_odds
from protocol.versions import AnyTask


def verify_folder(folder: Path, home: Home, rpc: str | None, *, offline: bool) -> Json:
    """Verify a result folder, and return the report of `peertune verify`.

    Raises `ReceiptError` if anything is amiss, and `ChainError` if `rpc` cannot be used.
    """
    receipt = read_receipt(folder)
    files = read_covered_files(folder, receipt)
    check_receipt(receipt, files, may_differ=set(REPLAY_FILES) - files.keys())
    check_nothing_added(folder, receipt)
    replay = parse_replay_file(files[REPLAY_FILE]) if REPLAY_FILE in files else None

    history, part = receipt.history, receipt.history.last
    assert part
    spec = trained_spec(receipt.course.whole, part.state)
    if receipt.rounds:
        _check_config(files.get(CONFIG_FILE, b""), spec)
        if METRICS_FILE in files:
            _check_metrics(files[METRICS_FILE], held_out_losses(history))
    merges = sum(_repeat_merge(folder, history, at) for at in range(len(receipt.rounds)))
    why_offline = (
        "--offline was given" if offline else _compare_with_chain(receipt, replay, home, rpc)
    )
    signed = {each.state.id: signed_votes(receipt, each) for each in receipt.tasks}
    if why_offline is not None:
        _require_signed_verdicts(receipt, signed)
    audited = history.audited
    summary = summarise_outcome(history, part, signed.__getitem__)
    summary |= {"valid": True, "checked_on_chain": why_offline is None, "why_offline": why_offline}
    summary |= {"model": spec.model.label, "steps": spec.steps, "merges_repeated": merges}
    summary["recipe"] = to_json(spec.recipe)
    summary |= {"audit": summarise_audit(audited or [(spec, spec.steps)])}
    summary |= {"chain_id": receipt.chain.chain_id, "market": receipt.chain.market}
    summary |= {"files": list(files)}
    why_not = why_not_replayable(receipt, files.keys())
    summary |= {"replayable": why_not is None, "why_not_replayable": why_not}
    summary["votes_cast"] = sum(len(voters(each.state)) for each in receipt.tasks)
    summary["market_version"] = receipt.version
    if isinstance(receipt, ReceiptV2):
        summary["collusion"] = list(map(asdict, collusion_odds(history, receipt.rules)))
    summary["votes_signed"] = sum(len(each.reports) for each in receipt.tasks)
    if audited:
        summary["checked"] = audit_claims.what_was_checked(audited)
        summary["catch_chance"] = audit_claims.catch_chances(audited)
        summary["not_seen"] = audit_claims.what_was_not_seen(history, receipt.rules)
    return summary


def _repeat_merge(folder: Path, history: JobHistory, round_: int) -> bool:
    """Check that the round's adapter is the merge of its parts. Return whether it had a merge."""
    used, whole = history.used(round_), history.plan.whole
    if len(used) == 1:
        return False
    files = (read_contribution(folder, history.plan, part) for part in used)
    try:
        merged = merge_files(whole.layout_hash, files)
    except MalformedAdapterError as error:
        raise ReceiptError(f"a contribution to round {round_ + 1} is malformed: {error}") from error
    if content_hash(merged) != history.rounds[round_].adapter:
        raise ReceiptError(f"round {round_ + 1}'s adapter is not the merge of its contributions")
    return True


def _check_config(data: bytes, spec: Spec) -> None:
    """Check the adapter's config against the spec.

    Its hash is not enough: the requester signs that, and could sign another file's.
    """
    with suppress(ValueError):
        if fits_spec(parse_json(data), spec):
            return
    raise ReceiptError(f"{CONFIG_FILE} does not describe the training that was checked")


def _check_metrics(data: bytes, held_out: Json | None) -> None:
    with suppress(ValueError):
        metrics = parse_json(data)
        if isinstance(metrics, dict) and metrics.get("held_out") == held_out:
            return
    raise ReceiptError(f"{METRICS_FILE} does not give the held-out losses that the verifiers found")


def _require_signed_verdicts(receipt: AnyReceipt, signed: Mapping[bytes, Reports]) -> None:
    history = receipt.history
    for task in (part.state for at in range(len(receipt.rounds)) for part in history.used(at)):
        if not has_signed_verdict(task, signed[task.id], receipt.rules):
            raise ReceiptError(
                "too few of its votes are signed to check it offline: give its chain's URL as --rpc"
            )


def _compare_with_chain(
    receipt: AnyReceipt, replay: ReplayFile | None, home: Home, rpc: str | None
) -> str | None:
    """Check the receipt against the chain. Return why that could not be done, if it could not."""
    chain = receipt.chain
    endpoint = rpc or _known_endpoint(receipt, home)
    if endpoint is None:
        return "no endpoint for its chain is known; pass --rpc"
    try:
        reader = ChainReader(
            endpoint,
            chain.chain_id,
            chain.market,
            chain.deploy_block,
            chain.deploy_block_hash,
            receipt.version,
        )
        if reader.contracts.rules != receipt.rules:
            raise ReceiptError("the network's rules on chain differ from the receipt's")
        read_task = partial(_read_task, reader, chain.deploy_block, reader.head().block)
        for part in receipt.tasks:
            if read_task(part.state.id) != part.state:
                raise ReceiptError("the chain's record of the task differs from the receipt's")
            contracts = reader.contracts
            if (
                isinstance(part, TaskReceiptV2)
                and isinstance(contracts, ContractsV2)
                and contracts.pool_seats(part.state) != part.pool_seats
            ):
                raise ReceiptError("the size of the task's pool differs from the receipt's")
        # With another order of rows, a replay would blame an honest trainer.
        if replay and replay.split_seed != _split_seed(reader, read_task, receipt.tasks[0]):
            raise ReceiptError(f"the split's seed in {REPLAY_FILE} differs from the chain's")
    except ChainError:
        if rpc is not None:
            raise
        return "its chain cannot be reached"
    return None


def _read_task(reader: ChainReader, first_block: int, head: int, task_id: bytes) -> AnyTask | None:
    state: ChainState = ChainState(b"", reader.contracts.version)
    for log in reader.logs(first_block, head, task_id):
        state.apply_to_task(decode_event(log))
    return state.tasks.get(task_id)


def _split_seed(
    reader: ChainReader, read_task: Callable[[bytes], AnyTask | None], part: AnyTaskReceipt
) -> bytes | None:
    origin = read_task(part.spec.origin.task) if part.spec.origin else None
    try:
        block = split_block(part.state, part.spec, {origin.id: origin} if origin else {})
    except PeerError as error:
        raise ReceiptError(str(error)) from error
    return reader.block_hash(block)


def _known_endpoint(receipt: AnyReceipt, home: Home) -> str | None:
    if home.network_file.exists():
        network = read_network_file(home.network_file)
        if receipt.chain.network_id in (network.id, (network.before_upgrade() or network).id):
            return network.rpc
    # A receipt comes from anywhere, so it may point at a devnet on this machine and nowhere else.
    named = receipt.chain.local_rpc
    return named if named and is_loopback(named) else None
