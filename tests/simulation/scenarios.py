"""Jobs of several tasks, and the faults that they meet. Each runs again when its node restarts."""

from contextlib import suppress
from functools import partial
from unittest.mock import patch

import trio

from node.jobs import shares
from node.jobs.attempts import tasks_of
from node.jobs.records import JobState
from node.net.interface import RefusedError
from protocol.errors import LocalError
from protocol.job_plan import Slot
from protocol.ledger import CheckPhase, Phase
from protocol.v2.state import CourtPhase, TaskV2
from tests.simulation import threads

LONG = {"steps": 9, "rounds": 3, "seed": 5}
SHARDED = {"steps": 6, "rounds": 2, "trainers": 3}
PAIR = SHARDED | {"trainers": 2}
_DEAD_S = 300
_CUT_OFF_S = 700  # Longer than a requester waits for an adapter.
_SLOW_STEP_S = 5
_STRAGGLING_STEP_S = 110
_UNSEATED_S = 30


async def _when(machine, job_id, condition):
    while not condition(job := machine.services.requester.jobs.find(job_id)):
        await trio.sleep(1)
    return job


async def _download_a_checkpoint(machine, job_id):
    while job := await _when(machine, job_id, lambda job: job.rounds):
        with suppress(LocalError):  # The disk is full, and the user is told so.
            await machine.services.requester.results.checkpoint(job, 1)
            return
        await trio.sleep(5)


def _inject(machine, kind="kill", seconds=_DEAD_S):
    from tests.simulation.cases import Fault

    machine.world.inject(Fault(kind, (machine.name,), seconds))


def _is_first_try(spec, first_step, shard=None):
    return (spec.first_step, spec.reposts, spec.shard and spec.shard.index) == (
        first_step,
        0,
        shard,
    )


async def job_in_windows(machine):
    """Two tasks of three windows each."""
    machine.world.patches.enter_context(patch.object(shares, "WINDOW_STEPS", (2,)))
    await machine.submit(steps=12, rounds=2, seed=5)


async def long_job(machine):
    job_id = await machine.submit(**LONG)
    await _download_a_checkpoint(machine, job_id)


async def long_job_twice(machine):
    """The second time, the second task's trainer cheats and the third's dies."""
    job_id = await machine.submit(**LONG)
    await _when(machine, job_id, lambda job: job.state == JobState.FINISHED)

    def is_forged(trainer, spec, step):
        if spec.first_step == 6 and step == 1 and not machine.world.long_away:
            _inject(trainer)
        return _is_first_try(spec, 3) and step == 1

    machine.world.is_forged = is_forged
    await machine.submit(2, **LONG)


async def cancelled_long_job(machine):
    def is_training_the_second(job):
        tasks = tasks_of(job, machine.peer.chain.state, Slot(1, 0))
        return tasks and tasks[0].phase == Phase.TRAINING

    job = await _when(machine, await machine.submit(**LONG), is_training_the_second)
    machine.services.requester.cancel(job)


async def long_job_whose_only_trainer_cheats(machine):
    machine.world.is_forged = lambda _, spec, step: _is_first_try(spec, 3) and step == 1
    await machine.submit(**LONG)


async def sharded_job(machine):
    await _submit_sharded(machine, trainers=2)


async def sharded_job_with_a_cheat(machine):
    machine.world.is_forged = lambda _, spec, step: _is_first_try(spec, 0, 1) and step == 2
    await _submit_sharded(machine)


async def sharded_job_with_a_straggler(machine):
    def slow_down(_trainer, spec, _step):
        threads.sleep(_STRAGGLING_STEP_S * _is_first_try(spec, 0, 0))

    machine.world.is_forged = slow_down
    await _submit_sharded(machine)


async def sharded_job_with_a_death(machine):
    def die(trainer, spec, step):
        if _is_first_try(spec, 0, 1) and step == 1 and not machine.world.long_away:
            _inject(trainer)

    machine.world.is_forged = die
    await _submit_sharded(machine)


async def sharded_job_whose_requester_is_cut_off(machine):
    job_id = await machine.submit(**PAIR | {"rounds": 1})
    await _when(machine, job_id, partial(_has_every_vote, machine))
    _inject(machine, "partition", _CUT_OFF_S)


async def sharded_job_whose_requester_is_cut_off_with_one_adapter(machine):
    machine.world.is_forged = lambda _, spec, step: threads.sleep(_SLOW_STEP_S * spec.shard.index)
    job_id = await machine.submit(**PAIR | {"rounds": 1})
    await _when(machine, job_id, partial(_has_every_vote, machine))
    _inject(machine, "partition", _CUT_OFF_S)


async def sharded_job_whose_rows_do_not_come(machine):
    def is_assigned(job):
        tasks = tasks_of(job, machine.peer.chain.state)
        return len(tasks) == 2 and all(task.trainer for task in tasks)

    async def serve_nothing(*_):
        raise RefusedError("the uplink is down")

    job_id, network = await machine.submit(**PAIR), machine.peer.network
    machine.world.long_away.add(machine.keys.address)
    network.serve_blobs(serve_nothing)
    await _when(machine, job_id, is_assigned)
    await _when(machine, job_id, lambda job: not is_assigned(job))
    network.serve_blobs(machine.peer.blob_store._serve)


async def long_job_whose_pool_runs_short(machine):
    await _unseat_between_rounds(machine, await machine.submit(**LONG), "verifier-0")


async def sharded_job_whose_trainers_restart(machine):
    await _unseat_between_rounds(machine, await machine.submit(**PAIR), "trainer-0", "trainer-1")


def _has_every_vote(machine, job):
    tasks = tasks_of(job, machine.peer.chain.state)
    return len(tasks) == job.plan.trainers and all(map(_is_revealing, tasks))


def _is_revealing(task):
    if isinstance(task, TaskV2):
        return task.check and task.check.phase >= CourtPhase.REVEALING
    return task.checks and task.checks[0].phase >= CheckPhase.REVEALING


async def _unseat_between_rounds(machine, job_id, *names):
    """As a clean stop and a start do."""

    async def restart(seats):
        await seats.leave(_UNSEATED_S)
        await back.wait()
        await seats.take()

    def is_drawn(job):
        tasks = tasks_of(job, machine.peer.chain.state)
        return len(tasks) == job.plan.trainers and all(x.verifiers for x in tasks)

    back = trio.Event()
    await _when(machine, job_id, is_drawn)
    for other in map(machine.world.machines.get, names):
        other.process.start(partial(restart, other.services.seats))
    await _when(machine, job_id, lambda job: job.rounds)
    await trio.sleep(_UNSEATED_S)
    back.set()


async def _submit_sharded(machine, **settings):
    job_id = await machine.submit(**SHARDED | settings)
    await _download_a_checkpoint(machine, job_id)
