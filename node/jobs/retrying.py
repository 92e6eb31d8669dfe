"""Who may still train a part of a job, when it is given up, and the task that is posted for it."""

from collections.abc import Mapping

from msgspec.structs import replace

from bootstrap.network_file import NetworkFile
from node.chain.state import ChainState
from node.jobs.book import Job, JobState, Posting
from protocol import pay
from protocol.course import Place
from protocol.ledger import Lapse, Phase, Task
from protocol.rules import MAX_PHASE_S, TRAINERS, Rules, Tariff
from protocol.task import Origin, Spec, Terms, task_id
from protocol.votes import Verdict

# Assignments that were never taken up cost only gas and time, so they have limits of their own.
MAX_ASSIGNMENTS = 128
MAX_IGNORED = 2
MAX_DECLINED = 32  # A sought-after trainer declines all but one of those that queue for it.
_NOT_REPEATED = (Verdict.ACCEPTED, Verdict.CANCELLED, Verdict.EXPIRED)


def tasks_of(job: Job, state: ChainState, place: Place | None = None) -> list[Task]:
    postings = job.postings if place is None else job.postings_at(place)
    return [state.tasks[each.task] for each in postings if each.task in state.tasks]


class Roster:
    """Who may train one place of a job. Whoever has had one shard's rows never gets another's."""

    def __init__(self, job: Job, state: ChainState, place: Place) -> None:
        self._job = job
        self._state = state
        self._barred = {*job.denied_trainers, *_unreliable(tasks_of(job, state, place))}
        self._holders: set[str | None] = set()
        self._elsewhere: set[str | None] = set()
        self._rivals: list[Task] = []
        for posting in job.postings:
            if (task := state.tasks.get(posting.task)) is None:
                continue
            self._barred |= {task.terms.requester, *_failed(task)}
            is_ours = job.course.place_of(posting.spec)[1] == place[1]
            if job.course.trainers > 1 and (task.phase == Phase.TRAINING or task.commitment):
                (self._holders if is_ours else self._elsewhere).add(task.trainer)
            elif not is_ours and task.outcome is None:
                self._rivals.append(task)

    def is_welcome(self, trainer: str) -> bool:
        return trainer not in self._barred and trainer in (self._job.allowed_trainers or [trainer])

    def admits(self, trainer: str) -> bool:
        return self.is_welcome(trainer) and trainer not in self._elsewhere

    def staked(self) -> set[str]:
        return set(filter(self.admits, self._state.pool(TRAINERS)))

    def holders(self) -> set[str]:
        """Those that have this shard's rows already."""
        return {trainer for trainer in self.staked() if trainer in self._holders}

    def spoken_for(self, assigning: Mapping[bytes, str]) -> set[str | None]:
        """Those that another shard has chosen, and that may yet decline it."""
        return {assigning.get(task.id, task.trainer) for task in self._rivals}


def why_give_up(job: Job, state: ChainState, place: Place) -> str | None:
    tasks, roster = tasks_of(job, state, place), Roster(job, state, place)
    bonded = sum(each.lapse.was_bonded for task in tasks for each in task.attempts)
    outcomes = [task.outcome for task in tasks if task.outcome is not None]
    if bonded + len(outcomes) >= job.attempts:
        return f"it has had its {job.attempts} attempt(s)"
    if sum(len(task.attempts) for task in tasks) >= MAX_ASSIGNMENTS:
        return "too many trainers have turned it down"
    if outcomes.count(Verdict.UNHELPFUL) >= 2:
        return "two trainers got too small a gain, so the recipe is the likely cause"
    if job.course.trainers > 1 and not roster.staked():
        return "every staked trainer has failed, or holds another shard"
    if job.allowed_trainers and not any(map(roster.admits, job.allowed_trainers)):
        return "every allowed trainer has failed"
    return None


def needs_posting(job: Job, state: ChainState, place: Place) -> bool:
    """Whether the place has no task yet, or one that has failed and is worth repeating."""
    if job.state != JobState.RUNNING or job.is_closed(place[0]):
        return False
    postings = job.postings_at(place)
    last = state.tasks.get(postings[-1].task) if postings else None
    return not postings or (last is not None and last.outcome not in (None, *_NOT_REPEATED))


def next_posting(
    job: Job, state: ChainState, network: NetworkFile, rules: Rules, place: Place, requester: str
) -> Posting | str:
    """The place's next task, or else why there can be none."""
    tasks, tariff = tasks_of(job, state, place), network.tariff
    if why := why_give_up(job, state, place):
        return why
    if tasks and not Roster(job, state, place).staked() - {requester}:
        return "no other trainer is staked"
    first = job.postings[0] if job.postings else None
    origin = Origin(first.task, first.spec.body_hash) if first else None
    start = job.rounds[place[0] - 1].adapter if place[0] else None
    spec = replace(job.course.piece(*place, start, origin), reposts=len(tasks))
    budget_wei = _budget_wei(job, state, tariff, rules, place)
    if budget_wei < pay.estimate(spec, tariff, rules, job.reward).total_wei:
        return "too little of the budget is left"
    terms = terms_of(job, spec, tariff, rules, requester, budget_wei)
    new_id = task_id(network.chain_id, network.market, terms)
    number = job.postings[-1].number + 1 if job.postings else 0
    return Posting(spec, terms, new_id, number, state.head.time)


def _budget_wei(job: Job, state: ChainState, tariff: Tariff, rules: Rules, place: Place) -> int:
    """The place's share. A repeat gets as much of it as the job's other tasks leave."""
    course = job.course
    estimates = [pay.estimate(x, tariff, rules, job.reward).total_wei for x in course.pieces()]
    all_wei = course.trainers * sum(estimates)
    shares = [job.budget_wei * each // all_wei for each in estimates]
    if not job.postings_at(place):
        return shares[place[0]]
    posted = {course.place_of(each.spec) for each in job.postings}
    promised_wei = course.trainers * sum(shares) - sum(shares[round_] for round_, _ in posted)
    for posting in job.postings:
        task = state.tasks.get(posting.task)
        is_settled = task is not None and task.outcome is not None
        cost_wei = -task.net_wei(task.terms.requester) if task else 0
        promised_wei += max(cost_wei, 0) if is_settled else posting.terms.budget_wei
    return min(shares[place[0]], job.budget_wei - promised_wei)


def terms_of(
    job: Job, spec: Spec, tariff: Tariff, rules: Rules, requester: str, budget_wei: int
) -> Terms:
    reward = pay.reward_for(spec, job.reward)
    terms = pay.fair_terms(
        spec, tariff, rules, requester, budget_wei, recheck=job.recheck, reward=reward
    )
    queued_s = min(job.check_turns * terms.check_s, MAX_PHASE_S)
    return replace(terms, check_s=max(terms.check_s, queued_s))


def _unreliable(tasks: list[Task]) -> set[str]:
    lapses = [(each.trainer, each.lapse) for task in tasks for each in task.attempts]
    limits = {Lapse.NOT_ACCEPTED: MAX_IGNORED, Lapse.DECLINED: MAX_DECLINED}
    return {who for who, how in lapses if lapses.count((who, how)) >= limits.get(how, 1)}


def _failed(task: Task) -> set[str]:
    failed = {each.trainer for each in task.attempts if each.lapse.was_bonded}
    # With no quorum, it was the verifiers who failed.
    if task.trainer and task.outcome not in (None, Verdict.UNDECIDED, *_NOT_REPEATED):
        failed.add(task.trainer)
    return failed
