"""The verifier on a version 2 network: a seat, a juror, and a second opinion on other seats."""

import trio

from node.peer.model_cache import ModelCache
from node.roles.v2.evidence import AuditTools
from node.roles.v2.juror import JurorDuty
from node.roles.v2.seat import SeatDuty
from node.roles.v2.second_opinions import SecondOpinionDuty
from node.store.database import Database


class VerifierV2:
    """The role that checks other peers' training, and judges disputes over it."""

    seat_class = SeatDuty
    juror_class = JurorDuty
    second_opinion_class = SecondOpinionDuty

    def __init__(self, tools: AuditTools, database: Database, model_cache: ModelCache) -> None:
        self._seat = self.seat_class(tools, database, model_cache)
        self._juror = self.juror_class(tools, database, model_cache)
        self._second_opinions = self.second_opinion_class(tools, database, model_cache)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            for duty in (self._seat, self._juror, self._second_opinions):
                nursery.start_soon(duty.run)

    def shutdown_warnings(self) -> list[str]:
        tasks = dict.fromkeys(duty[0] for duty in (*self._seat.duties(), *self._juror.duties()))
        return [
            f"Task {task_id.hex()[:8]} is waiting for this node's vote. Start it again soon, or it "
            "loses a hundredth of its stake, and a tenth if the vote is sealed already."
            for task_id in tasks
        ]
