"""Put a task on chain. A job that is under way waits out a shortage of verifiers or of funds."""

import trio

from contracts.rpc import InsufficientFundsError, RevertedError
from node.jobs.attempts import tasks_of
from node.jobs.events import Narrator
from node.jobs.store import Job, JobBook, JobState, Line, Posting
from node.peer.context import Peer
from protocol.errors import LocalError

_RETRY_S = 5


async def post(peer: Peer, book: JobBook, narrator: Narrator, job: Job, posting: Posting) -> bool:
    """A task's id is the hash of its terms, so posting again after a crash cannot pay twice."""
    place = job.course.place_of(posting.spec)
    patience_s = peer.rules.open_s if tasks_of(job, peer.chain.state) else 0
    # Not by the chain's clock, which leaps when a devnet resumes.
    give_up_at = trio.current_time() + patience_s
    while (error := await _refusal(peer, posting)) is not None:
        may_pass = isinstance(error, InsufficientFundsError) or error.reason == "too few verifiers"
        if may_pass and trio.current_time() < give_up_at:
            text = f"Cannot post it yet, so trying for {patience_s // 60:,} minutes. {error}"
            narrator.say_of(job, place, Line("waiting to post", text))
            await trio.sleep(_RETRY_S)
            job = book.find(job.id)
            if job.state == JobState.RUNNING and not job.is_closed(place[0]):
                continue
        narrator.say_of(job, place, Line("not posted", f"The task could not be posted. {error}"))
        others = (each for each in book.find(job.id).postings if each != posting)
        book.update(job.id, postings=tuple(others))
        return False
    return True


async def _refusal(peer: Peer, posting: Posting) -> RevertedError | InsufficientFundsError | None:
    chain = peer.chain
    refund_is_due = bool(chain.state.owed_wei(peer.address))
    try:
        await chain.send(chain.contracts.post(posting.terms))
    except (RevertedError, InsufficientFundsError) as error:
        await chain.changed()
        if posting.task in chain.state.tasks:
            return None
        if isinstance(error, InsufficientFundsError) and refund_is_due:
            raise LocalError("A refund is on its way, and the budget needs it.") from error
        if isinstance(error, RevertedError) and error.reason == "already posted":
            raise
        return error
    return None
