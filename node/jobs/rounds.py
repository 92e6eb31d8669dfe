"""When a round stops waiting for its stragglers, and the adapter that it ends with."""

import logging
from collections.abc import Collection

from node.chain.state import ChainState
from node.common.files import write_atomically
from node.jobs.attempts import UNTRAINED, tasks_of
from node.jobs.folder import JobFolder
from node.jobs.records import Job, JobState
from protocol.adapter import MalformedAdapterError, layout_in, read_adapter
from protocol.hashing import content_hash
from protocol.job_history import AnyTaskReceipt, JobHistory, task_receipt
from protocol.job_plan import Round, Slot
from protocol.ledger import Phase
from protocol.merge import merge_files
from protocol.versions import AnyRules
from protocol.votes import Verdict

# In times to answer a challenge: enough to find a trainer dead, and for another to take over.
_MIN_WAIT = 3
logger = logging.getLogger(__name__)


def history_of(job: Job, state: ChainState) -> JobHistory:
    posted = (each for each in job.postings if each.task in state.tasks)
    parts = [task_receipt(each.spec, state.tasks[each.task]) for each in posted]
    return JobHistory(job.plan, parts, job.rounds)


def slots_in(job: Job, round_: int) -> list[Slot]:
    return [Slot(round_, shard) for shard in range(job.plan.trainers)]


def has_waited_enough(
    job: Job, state: ChainState, rules: AnyRules, ended: Collection[Slot]
) -> bool:
    """Whether the round may close without its stragglers.

    Once half of the shards are in, the others have as long again to commit. Work that has been
    committed is waited for, and so is all training in a job's last round: it is paid for either
    way, and no later round is held up.
    """
    round_ = len(job.rounds)
    postings = [x for x in job.postings if job.plan.slot_of(x.spec).round == round_]
    shards = {job.plan.slot_of(each.spec) for each in postings}
    tasks = {slot: tasks_of(job, state, slot) for slot in shards}
    latest = {slot: tries[-1] for slot, tries in tasks.items() if tries}
    shards -= {slot for slot, task in latest.items() if task.outcome in UNTRAINED}
    accepted = sorted(
        task.closed_at
        for slot, task in latest.items()
        if slot in ended and task.outcome == Verdict.ACCEPTED and not task.has_diverged
    )
    if not accepted or 2 * len(accepted) < len(shards):
        return False
    half_in_at = accepted[(len(shards) - 1) // 2]
    wait_s = max(half_in_at - postings[0].made_at, _MIN_WAIT * rules.accept_s)
    is_last = round_ == job.plan.rounds - 1 or job.state == JobState.CANCELLING
    awaited = Phase.TRAINING if is_last else Phase.CHECKING
    is_held = any(task.phase >= awaited and slot not in ended for slot, task in latest.items())
    return state.head.time > half_in_at + wait_s and not is_held


def usable_adapters(job: Job, history: JobHistory, folder: JobFolder) -> dict[bytes, bytes]:
    """The hashes of the present round's adapters, by task. Blocks on the disk."""
    usable = {}
    for slot in slots_in(job, len(job.rounds)):
        for part in history.tasks_in(slot)[-1:]:
            if part.state.commitment and _is_usable(job, part, folder):
                usable[part.state.id] = part.state.commitment.adapter_hash
    return usable


def close_round(job: Job, history: JobHistory, folder: JobFolder) -> Round | None:
    """Merge the round's adapters. None if it gave none that can be used. Blocks on the disk."""
    usable = usable_adapters(job, history, folder)
    if len(usable) <= 1:
        return next((Round((task,), adapter) for task, adapter in usable.items()), None)
    ends = (folder.adapter(each).read_bytes() for each in usable.values())
    merged = merge_files(job.spec.layout_hash, ends)
    write_atomically(folder.adapter(content_hash(merged)), merged)
    return Round(tuple(usable), content_hash(merged))


def _is_usable(job: Job, part: AnyTaskReceipt, folder: JobFolder) -> bool:
    assert part.state.commitment
    path = folder.adapter(part.state.commitment.adapter_hash)
    if part.state.outcome != Verdict.ACCEPTED or not path.exists():
        return False
    if job.plan.trainers == 1:
        return True
    try:  # Only a group that did not check could have let a malformed one through.
        data = path.read_bytes()
        read_adapter(layout_in(data, job.spec.layout_hash), data)
    except MalformedAdapterError as error:
        logger.warning("Task %s: its adapter is left out: %s", part.state.id.hex()[:8], error)
        return False
    return not part.state.has_diverged
