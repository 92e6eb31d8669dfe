import os
import time
from types import SimpleNamespace

import pytest
import trio

from node.net.interface import RefusedError
from node.peer.blob_store import KEEP_S, BlobStore, unchecked
from protocol.errors import PeerError
from protocol.hashing import content_hash
from protocol.identity import Identity
from protocol.messages import Item, Want
from protocol.votes import Verdict
from tests.node.fakes import HandChain

WANT = Want(bytes(32), Item.OPENING)


class Holders:
    """Peers that each hold some bytes, or nothing."""

    def __init__(self, **held):
        self.held = held
        self.asked = []

    def serve_blobs(self, provider):
        pass

    async def fetch(self, peer, name, destination, **limits):
        self.asked.append(peer.decode())
        if self.held[peer.decode()] is None:
            raise RefusedError("not here")
        if self.held[peer.decode()] == "stalls":
            await trio.sleep_forever()
        destination.write_bytes(self.held[peer.decode()])


def custody_among(holders, root):
    chain = HandChain()
    chain.state.identities = {name: Identity(name, name.encode(), b"") for name in holders.held}
    return BlobStore(root, chain, holders, "me"), chain


async def only_genuine(path):
    if path.read_bytes() != b"genuine":
        raise PeerError("it is not genuine")
    return "used"


async def test_a_source_that_sent_junk_is_dropped_and_another_is_waited_for(
    tmp_path, nursery, autojump_clock
):
    holders = Holders(trainer=b"junk", seat=None)
    blob_store, _ = custody_among(holders, tmp_path)

    async def arrive_later():
        await trio.sleep(20)
        holders.held["seat"] = b"genuine"

    nursery.start_soon(arrive_later)
    sources = ["trainer", "me", "seat"]
    assert await blob_store.obtain(WANT, sources, only_genuine, max_bytes=9, until=100) == "used"
    assert holders.asked.count("trainer") == 1
    assert "me" not in holders.asked


async def test_waiting_ends_by_the_chains_time_and_names_the_first_sources_fault(
    tmp_path, nursery, autojump_clock
):
    blob_store, chain = custody_among(Holders(trainer=b"junk", seat=None), tmp_path)
    errors = []

    async def obtain():
        with pytest.raises(PeerError) as caught:
            await blob_store.obtain(WANT, ["trainer", "seat"], only_genuine, max_bytes=9, until=100)
        errors.append(str(caught.value))

    nursery.start_soon(obtain)
    await chain.mine(100)
    await trio.sleep(1000)
    assert errors == []
    await chain.mine(1)
    assert errors == ["the opening did not arrive: it is not genuine"]
    assert not blob_store.path(WANT).exists()


async def test_a_source_that_stalls_keeps_no_other_from_being_heard(
    tmp_path, nursery, autojump_clock
):
    holders = Holders(first="stalls", trainer=None, seat="stalls")
    blob_store, _ = custody_among(holders, tmp_path)

    async def arrive_later():
        await trio.sleep(60)
        holders.held["trainer"] = b"genuine"

    nursery.start_soon(arrive_later)
    with trio.fail_after(70):
        await blob_store.obtain(WANT, list(holders.held), only_genuine, max_bytes=9, until=100)


async def test_a_node_that_is_late_still_asks(tmp_path):
    blob_store, chain = custody_among(Holders(trainer=b"genuine"), tmp_path)
    await chain.mine(200)
    assert (
        await blob_store.obtain(WANT, ["trainer"], only_genuine, max_bytes=9, until=100) == "used"
    )


@pytest.mark.parametrize(
    ("outcome", "age_s", "kept"),
    [
        (None, KEEP_S + 60, ["adapter", "log", "training_rows"]),
        (Verdict.ACCEPTED, KEEP_S - 60, ["adapter"]),
        (Verdict.ACCEPTED, KEEP_S + 60, []),
    ],
)
async def test_other_peoples_data_goes_when_the_task_ends_and_the_adapter_a_week_later(
    outcome, age_s, kept, tmp_path
):
    blob_store, chain = custody_among(Holders(), tmp_path)
    chain.state.tasks[WANT.task] = SimpleNamespace(outcome=outcome, involves=lambda _: True)
    folder = blob_store.folder(WANT.task)
    (folder / "log").mkdir(parents=True)
    for item in (Item.ADAPTER, Item.TRAINING_ROWS):
        blob_store.path(Want(WANT.task, item)).touch()
    os.utime(folder, (time.time() - age_s,) * 2)

    await blob_store.sweep()
    assert sorted(path.name for path in folder.glob("*")) == kept


async def test_a_file_from_an_earlier_attempt_is_not_taken_for_the_committed_one(tmp_path):
    blob_store, _ = custody_among(Holders(trainer=b"genuine"), tmp_path)
    blob_store.folder(WANT.task).mkdir()
    blob_store.path(WANT).write_bytes(b"my own")
    limits = {"max_bytes": 9, "until": 100, "expected_hash": content_hash(b"genuine")}
    path = await blob_store.obtain(WANT, ["trainer"], unchecked, **limits)
    assert path.read_bytes() == b"genuine"
