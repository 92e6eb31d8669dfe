"""What must hold at the end of every run. Each function yields what does not."""

from collections import Counter
from unittest.mock import patch

from contracts.binding import decode_event
from node.api.openai.objects import files_in
from node.chain import reader
from node.jobs.attempts import tasks_of
from node.jobs.folder import JobFolder
from node.jobs.records import JobState
from node.jobs.rounds import history_of
from node.reputation.archive import StoredAttestation
from node.results.verify import verify_folder
from node.results.write import checkpoint_names
from protocol.attestations import Attestation, attestations_due
from protocol.errors import PeertuneError
from protocol.ledger import Purpose
from protocol.messages import unseal
from protocol.receipt import ADAPTER_FILE, RECEIPT_FILE
from protocol.v2.state import TaskV2
from protocol.v2.votes import SeatFault
from protocol.votes import Judgement, Verdict
from tests.simulation import flawed
from tests.simulation.chain import FUNDS_WEI, MINER, NOBODY
from tests.simulation.endpoint import URL, Endpoint
from tests.simulation.machine import started_jobs

# The same bytes can be due again: for another attempt, another round or another debt.
_RENEWABLE = ("assign", "decline", "challenge", "answer", "draw", "advance", "waive", "withdraw")
_RENEWABLE += ("abstain",)
_REPORTED = ("verdict", "complete", "steps_done", "rounds", "merges_repeated", "checked", "audit")
_REPORTED += ("not_seen", "votes_cast", "votes_signed")


def unfinished(world):
    """What is still to happen. A run ends when nothing is, and fails if that takes too long."""
    chain, machines = world.chain, world.machines.values()
    for task in chain.state.open_tasks.values():
        yield f"a task is still {task.phase.name.lower()}"
    if not chain.is_idle():
        yield "a transaction is still pending"
    for machine in machines:
        if machine.services is None or machine.process.is_dead:
            yield f"{machine.name} is not running"
            continue
        jobs = started_jobs(machine.services.requester)
        if sum(job.state == JobState.FINISHED for job in jobs) < machine.plan.jobs:
            yield f"{machine.name} has a job that did not end"
        if chain.state.owed_wei(machine.keys.address):
            yield f"{machine.name} has not collected what it is owed"
        if machine.peer.chain.state.tasks != chain.state.tasks:
            yield f"{machine.name} does not see the tasks as they are on chain"
        elif not _attestations_due(world) <= _attestations_stored(world, machine):
            yield f"{machine.name} has not stored every attestation"


def _attestations_due(world):
    return {
        (task.id, attestation.attempt, machine.keys.peer_key)
        for task in world.chain.state.tasks.values()
        for machine in world.machines.values()
        for attestation in attestations_due(task, machine.keys.address, 0)
    }


def _attestations_stored(world, machine):
    kept = machine.peer.database.all(StoredAttestation)
    unsealed = (unseal(each.sealed, Attestation, world.network_file.id) for each in kept)
    return {(said.task, said.attempt, author) for author, said in unsealed}


def broken(world):
    for check in (_results, _punishments, _repeats, money):
        yield from check(world)


def finished_jobs(world):
    for machine in world.machines.values():
        for job in started_jobs(machine.services.requester) if machine.services else ():
            if job.state == JobState.FINISHED:
                yield machine, job


def _listed_files(job, state, folder):
    """The OpenAI routes name a checkpoint's files before they are written."""
    for number, names in enumerate(checkpoint_names(job, history_of(job, state), folder), 1):
        written = folder.result if number == len(job.rounds) else folder.checkpoint(number)
        found = [file.filename for file in files_in(written, "", 0)]
        if RECEIPT_FILE in found and found != names:
            yield f"checkpoint {number} is listed with {names}, and holds {found}"


def _results(world):
    state, known = world.chain.state, set()
    for machine, job in finished_jobs(world):
        tasks, folder = tasks_of(job, state), machine.services.requester.results.folder(job)
        known |= {task.id for task in tasks}
        is_delivered = bool(job.rounds)
        world.jobs["delivered" if is_delivered else "refunded"] += 1
        try:
            with patch.object(reader, "connect", lambda _url: Endpoint(world.chain, None)):
                found = verify_folder(folder, machine.home, URL, offline=False)
                for checkpoint in folder.parent.glob("checkpoint-*"):
                    verify_folder(checkpoint, machine.home, URL, offline=False)
            if job.plan.tasks > 1:
                world.results.append(
                    {key: found.get(key) for key in _REPORTED}
                    | {"why_stopped": job.progress.why_stopped}
                )
        except PeertuneError as error:
            yield f"a receipt does not verify: {error}"
        yield from _listed_files(job, state, JobFolder(machine.home, job.id))
        if (
            any(task.outcome == Verdict.ACCEPTED for task in tasks)
            != (folder / ADAPTER_FILE).exists()
        ):
            yield "an adapter was paid for and not delivered, or the reverse"
        if not is_delivered and not world.long_away:
            yield f"a job ended {tasks[-1].outcome.name.lower()}, though no outage was long"
        if len(job.rounds) < job.plan.rounds and not (
            world.long_away or world.cheats or job.progress.was_cancelled
        ):
            yield f"a job stopped early, as {job.progress.why_stopped}"
        if -sum(task.net_wei(task.terms.requester) for task in tasks) > job.quote.budget_wei:
            yield "a job cost more than its budget"
        yield from _shared_shards(world, job)
        for task in tasks:
            if task.outcome != Verdict.ACCEPTED and task.net_wei(task.terms.requester) < 0:
                yield from _unrefunded(task)
    if any(task.outcome and task.id not in known for task in state.tasks.values()):
        yield "a task was paid for that belongs to no finished job"


def _shared_shards(world, job):
    held = set()
    for posting in job.postings:
        task = world.chain.state.tasks[posting.task]
        held |= {(each.payer, posting.spec.shard) for each in task.deposits if each.kind == "bond"}
    for trainer, shards in Counter(trainer for trainer, _ in held).items():
        if shards > 1:
            yield f"{world.name_of(trainer)} was given {shards} shards"


def _unrefunded(task):
    def paid_wei(purpose):
        return sum(paid.amount_wei for paid in task.payments if paid.purpose == purpose)

    # Version 2's requester pays the juries that look for its rows.
    is_v2 = isinstance(task, TaskV2)
    allowed_wei = paid_wei(Purpose.DISPUTE_FEE) if is_v2 else paid_wei(Purpose.BURN) // 2
    if -task.net_wei(task.terms.requester) > allowed_wei:
        yield f"a task ended {task.outcome.name.lower()} and was not refunded"


def _burned_stakes(world, liars):
    state = world.chain.state
    for address in (machine.keys.address for machine in world.machines.values()):
        for burned in state.burned(address):
            former = state.tasks[burned.task].check.former_seats
            has_lied = any(x.holder == address and x.share in flawed.LYING_SEATS for x in former)
            was_away = burned.fault in (SeatFault.ABSENT, SeatFault.UNREVEALED)
            if not (address in liars and has_lied) and not (
                was_away and address in world.long_away
            ):
                yield f"{world.name_of(address)} was judged {burned.fault.name.lower()}"


def _punishments(world):
    liars = {x.keys.address for x in world.machines.values() if _may_lie(x)}
    yield from _burned_stakes(world, liars)
    for task in world.chain.state.tasks.values():
        for check in () if isinstance(task, TaskV2) else task.checks:
            for at, seat in enumerate(check.seats):
                if seat.holder in liars and at in flawed.LYING_SEATS:
                    continue
                allowed = [None, Judgement.PAID]
                if world.long_away:
                    allowed.append(Judgement.UNPAID)
                if seat.holder in world.long_away:
                    allowed.append(Judgement.ABSENT)
                if seat.judgement not in allowed:
                    yield f"{world.name_of(seat.holder)} was judged {seat.judgement.name.lower()}"
        is_excused = task.trainer in world.long_away
        is_innocent = task.trainer not in world.cheats
        if (is_innocent and task.outcome in (Verdict.FORGED, Verdict.MALFORMED)) or (
            task.outcome in (Verdict.WITHHELD, Verdict.UNDRAWN) and not is_excused
        ):
            yield f"{world.name_of(task.trainer)} was convicted: {task.outcome.name.lower()}"
        for attempt in task.attempts:
            # With no rows from its requester, a trainer can only withdraw.
            excuses = {attempt.trainer, task.terms.requester} & world.long_away
            if attempt.lapse.was_bonded and not excuses:
                yield f"{world.name_of(attempt.trainer)} lost money: {attempt.lapse.name.lower()}"


def _may_lie(machine):
    return machine.plan.classes.verifier is flawed.LyingVerifier


def _repeats(world):
    history, latest = list(world.chain.mined.values()), {}
    for at, mined in enumerate(history):
        key = mined.sender, mined.call
        if key in latest and mined.name != "nothing":
            earlier = history[latest[key]]
            overlapped = mined.offered_at < earlier.block
            # It lost a race, if somebody else moved the task on after it was sent.
            others = (x for x in history[latest[key] : at] if x.sender != mined.sender)
            was_needless = not mined.succeeded and all(x.block <= mined.offered_at for x in others)
            between = history[latest[key] : at]
            is_renewable = (
                mined.name in _RENEWABLE
                or (mined.name == "join" and _lost_a_seat(mined.sender, between))
                or (mined.name == "accept" and any(x.name == "back_out" for x in between))
            )
            if not is_renewable or overlapped or was_needless:
                yield f"{world.name_of(mined.sender)} sent its {mined.name} twice"
        latest[key] = at


def _lost_a_seat(holder, transactions):
    events = (decode_event(log) for mined in transactions for log in mined.logs)
    return any(event.name == "Left" and event.fields["holder"] == holder for event in events)


def money(world):
    """Each balance is what the events and the gas say, and together they are all that there was."""
    chain, state = world.chain, world.chain.state
    expected = Counter({machine.keys.address: FUNDS_WEI for machine in world.machines.values()})
    total_wei = expected.total()
    registry, market = chain.registry, chain.market
    for mined in chain.mined.values():
        expected[mined.sender] -= mined.gas * mined.gas_price_wei
        expected[MINER] += mined.gas * (mined.gas_price_wei - chain.base_fee_wei)
        total_wei -= mined.gas * chain.base_fee_wei

    def move(payer, payee, amount_wei):
        expected[payer] -= amount_wei
        expected[payee] += amount_wei

    for event in map(decode_event, chain.logs):
        match event.name, event.fields:
            case "Joined", {"holder": holder, "paid_wei": amount_wei}:
                move(holder, registry, amount_wei)
            case "Entered", {"account": account, "fee_wei": amount_wei}:
                move(account, NOBODY if chain.version == 1 else registry, amount_wei)
            case "Unstaked", {"holder": holder, "amount_wei": amount_wei}:
                move(registry, holder, amount_wei)
            case "Withdrawn", {"payee": payee, "amount_wei": amount_wei}:
                move(market, payee, amount_wei)
    for deposit in (deposit for task in state.tasks.values() for deposit in task.deposits):
        is_penalty = deposit.kind.startswith("penalty")
        move(registry if is_penalty else deposit.payer, market, deposit.amount_wei)
    accounts = dict.fromkeys([*expected, *chain.contracts])
    for address in accounts:
        if error_wei := chain.balance_wei(address) - expected[address]:
            yield f"{world.name_of(address)} has {error_wei:+} wei against the events"
    if sum(map(chain.balance_wei, accounts)) != total_wei:
        yield "money was made or lost"
    if not state.open_tasks and chain.balance_wei(market) != sum(
        map(state.owed_wei, {*accounts, NOBODY})
    ):
        yield "the Market holds money that is owed to nobody"
