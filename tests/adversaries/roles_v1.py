"""Version 1's trainer and verifier, except where the network's conduct says otherwise.

A verifier's conduct goes by the seat that it was drawn to, so no test depends on the draw.
"""

import trio
from msgspec.structs import replace

from node.roles.v1.trainer import TrainerV1
from node.roles.v1.verifier import Verifier
from node.worker.messages import Finding
from protocol.messages import Item, Want
from protocol.votes import MAX_DISTANCE, Ballot, Reason, Verdict
from tests.adversaries.conduct import conduct_of, home_of
from tests.adversaries.edited_log import EditedLog
from tests.adversaries.trainer import ScriptedTraining

_MADE_UP = Ballot(Verdict.ACCEPTED, Reason.PASSED, 10, 6_000_000, 3_000_000, witness=2**95 + 1)
_UNCHECKED_VOTES = {
    "accept": _MADE_UP,
    "reject": Ballot(Verdict.FORGED, Reason.BLOCK, MAX_DISTANCE),
    "withheld": Ballot(Verdict.WITHHELD, Reason.NOT_OPENED),
}


def _conduct_of(role):
    return conduct_of(home_of(role))


class ScriptedTrainer(ScriptedTraining, TrainerV1):
    async def share_step_roots(self, task, spec):
        match _conduct_of(self).get("step_roots"):
            case None:
                await super().share_step_roots(task, spec)
            case "false":
                path = self._blob_store.path(Want(task.id, Item.STEP_ROOTS))
                path.write_bytes(bytes(32 * spec.steps))

    async def _open_to_groups(self, task, spec):
        if "declares" not in _conduct_of(self):
            await super()._open_to_groups(task, spec)

    def log_of(self, task, spec):
        return EditedLog(self.log_folder(task), spec)

    async def open(self, task, spec, group):
        if not _conduct_of(self).get("silent_trainer"):
            await super().open(task, spec, group)

    async def grounds_for_appeal(self, task, group):
        conduct = _conduct_of(self)
        if "training" in conduct and not conduct.get("cheat_appeals"):
            return None
        return await super().grounds_for_appeal(task, group)


class ScriptedVerifier(Verifier):
    def _conduct(self, task, group):
        seat = task.checks[group].seat_of(self._address)
        seats = _conduct_of(self).get("seats", [])
        return seats[seat] if seat < len(seats) else "honest"

    async def check(self, task, group):
        conduct = self._conduct(task, group)
        if conduct == "absent":
            await trio.sleep_forever()
        if conduct in _UNCHECKED_VOTES:
            return Finding(_UNCHECKED_VOTES[conduct], "made up")
        finding = await super().check(task, group)
        if conduct == "wrong witness":
            return replace(finding, ballot=replace(finding.ballot, witness=_MADE_UP.witness))
        return finding

    async def reveal(self, task, group, seat, vote):
        if self._conduct(task, group) != "never reveals":
            await super().reveal(task, group, seat, vote)

    def grounds_for_appeal(self, task, group, seat):
        honest = self._conduct(task, group) == "honest"
        return super().grounds_for_appeal(task, group, seat) if honest else None
