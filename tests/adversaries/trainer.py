"""What a trainer can be told to do on either version of the market."""

from msgspec.structs import replace

from protocol.messages import Item, Want
from tests.adversaries.conduct import conduct_of, home_of


def _conduct_of(role):
    return conduct_of(home_of(role))


class ScriptedTraining:
    def on_announcement(self, task, spec, announcement):
        if not _conduct_of(self).get("no_bids"):
            super().on_announcement(task, spec, announcement)

    async def train(self, task, spec, rows_by):
        conduct = _conduct_of(self)
        while self._stalls(spec):
            await self._chain.changed()
        commitment = await super().train(task, spec, rows_by)
        if conduct.get("keeps_adapter"):
            self._blob_store.path(Want(task.id, Item.ADAPTER)).unlink()
        return replace(commitment, **conduct.get("declares", {}))

    def _stalls(self, spec):
        conduct = _conduct_of(self)
        return conduct.get("stalls") or conduct.get("stalls_from_step") == spec.first_step

    async def answer_challenge(self, challenge):
        if not _conduct_of(self).get("no_answer"):
            await super().answer_challenge(challenge)
