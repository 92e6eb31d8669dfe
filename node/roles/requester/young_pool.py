"""What a quote makes of seats that are too new to be drawn for a task."""

from msgspec.structs import replace

from contracts.binding_v2 import ContractsV2
from node.chain.interface import Chain
from node.common.concurrency import in_thread
from node.jobs.records import Job
from node.roles.requester.precision import MIN_SHARED_SEATS
from protocol.errors import UserError
from protocol.task import Spec
from protocol.v2.rules import RulesV2

_SHORT_WAIT_S = 20  # A devnet's, which a trainer sits out before it accepts.


async def _drawable(chain: Chain, pool: bytes, requester: str) -> int:
    contracts, now = chain.contracts, chain.state.head.time
    if not isinstance(contracts, ContractsV2) or contracts.rules.wait_s <= _SHORT_WAIT_S:
        return len(chain.state.pool(pool) - {requester})
    return await in_thread(lambda: contracts.drawable_seats(pool, now, [requester]))


async def why_too_young(chain: Chain, spec: Spec, requester: str) -> str | None:
    """Say why an exact job would be judged by far fewer seats than an ordinary one."""
    exact, ordinary = [await _drawable(chain, x, requester) for x in (spec.pool, spec.model.id)]
    if ordinary >= chain.contracts.rules.min_seats and exact < MIN_SHARED_SEATS * ordinary:
        return f"only {exact} exact verifiers have been seated for long enough to be drawn"
    return None


async def with_drawable_seats(chain: Chain, job: Job, requester: str) -> Job:
    """Refuse a job that no trainer could accept soon, and warn if few seats are old enough."""
    spec, rules = job.spec, chain.contracts.rules
    if not isinstance(rules, RulesV2):
        return job
    seats = await _drawable(chain, spec.pool, requester)
    seated = len(chain.state.pool(spec.pool) - {requester})
    wait = f"A verifier can be drawn only {rules.wait_s / 3600:,.3g} hours after it joins."
    if seats < rules.min_seats:
        raise UserError(
            f"{wait} {seats} of those for {spec.model.label} can be by now, and a task needs "
            f"{rules.min_seats}. Try again later. Nothing was spent."
        )
    if seats >= MIN_SHARED_SEATS * seated:
        return job
    note = f"{wait} So only {seats} of the {seated} will check and judge this job. Later is safer."
    return replace(job, quote=replace(job.quote, notes=(*job.quote.notes, note)))
