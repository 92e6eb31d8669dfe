from types import SimpleNamespace

import pytest
import trio
from msgspec.structs import replace

from node.net.interface import GossipVerdict, RefusedError, UnreachableError
from node.peer.announcements import PULL_AFTER_S, REMIND_AFTER_S, Announcements
from node.peer.messenger import Messenger
from protocol.errors import PeerError
from protocol.ledger import Phase
from protocol.messages import (
    Announcement,
    ExactAnnouncement,
    announcement_kind,
    announcement_of,
    seal,
)
from tests.node.fakes import HandChain
from tests.node.markets import add_task, state_with
from tests.protocol.samples import EXACT, NETWORK, SPEC, keys_of, later_versions


class Wires:
    """A network on which gossip arrives only when a test delivers it."""

    def __init__(self):
        self.replies, self.asked, self.services, self.topics = {}, [], {}, {}

    def connected_peers(self):
        return [keys_of("neighbour").peer_key]

    def serve(self, service, handler):
        self.services[service] = handler

    async def subscribe(self, topic, handler):
        self.topics[topic.rpartition("/")[2]] = handler

    async def gossip(self, data, kind=Announcement):
        return await self.topics[kind.TAG](data)

    async def request(self, peer, service, _data, timeout_s):
        name = next(n for n in ("neighbour", "requester") if keys_of(n).peer_key == peer)
        self.asked.append(name)
        if name not in self.replies:
            raise UnreachableError("no answer")
        if service != announcement_kind(self.replies[name]).TAG:
            raise RefusedError("another kind")
        return self.replies[name]


@pytest.fixture
async def node(nursery, tmp_path):
    chain, wires, heard = HandChain(), Wires(), []
    chain.state = state_with("me", "requester", "neighbour")
    task = add_task(chain.state, "requester")
    blob_store = SimpleNamespace(path=lambda _: tmp_path / "announcement")
    messenger = Messenger(keys_of("me"), NETWORK, wires, chain.state)
    announcements = Announcements(
        chain, wires, messenger, blob_store, lambda task, *_: heard.append(task.id)
    )
    nursery.start_soon(announcements.run)
    await chain.mine()
    return SimpleNamespace(chain=chain, wires=wires, heard=heard, task=task)


def announcement(task, by="requester", spec=SPEC):
    return seal(announcement_of(task.id, spec), keys_of(by), NETWORK)


async def test_gossip_that_arrives_leaves_nothing_to_ask(node, autojump_clock):
    assert await node.wires.gossip(announcement(node.task)) == GossipVerdict.ACCEPT
    await trio.sleep(3 * PULL_AFTER_S)

    assert (node.heard, node.wires.asked) == ([node.task.id], [])
    assert await node.wires.services[Announcement.TAG](b"", node.task.id) == announcement(node.task)


async def test_a_missed_announcement_is_pulled_from_a_neighbour(node, autojump_clock):
    node.wires.replies["neighbour"] = announcement(node.task)
    await trio.sleep(PULL_AFTER_S + 1)

    assert (node.heard, node.wires.asked) == ([node.task.id], ["neighbour"])


@pytest.mark.parametrize(
    "lie", [{"by": "neighbour"}, {"spec": replace(SPEC, reposts=1)}], ids=["signer", "spec"]
)
async def test_a_forged_announcement_counts_for_nothing(node, autojump_clock, lie):
    assert await node.wires.gossip(announcement(node.task, **lie)) == GossipVerdict.REJECT
    node.wires.replies["neighbour"] = announcement(node.task, **lie)
    await trio.sleep(PULL_AFTER_S + 1)
    assert (node.heard, node.wires.asked) == ([], ["neighbour", "requester"])

    node.wires.replies["requester"] = announcement(node.task)
    await trio.sleep(2 * PULL_AFTER_S)
    assert node.heard == [node.task.id]


async def test_a_trainer_is_reminded_until_the_task_stops_hiring(node, autojump_clock):
    await node.wires.gossip(announcement(node.task))
    await trio.sleep(2 * REMIND_AFTER_S + 1)
    assert len(node.heard) == 3

    state = node.chain.state
    state.tasks[node.task.id] = replace(node.task, phase=Phase.CLOSED)
    del state.open_tasks[node.task.id]
    await node.chain.mine()
    await trio.sleep(2 * REMIND_AFTER_S)

    assert (len(node.heard), node.wires.asked) == (3, [])
    assert await node.wires.gossip(announcement(node.task)) == GossipVerdict.IGNORE
    with pytest.raises(PeerError, match="not heard"):
        await node.wires.services[Announcement.TAG](b"", node.task.id)


async def test_a_later_releases_gossip_is_ignored_and_not_held_against_its_forwarder(node):
    verdicts = [await node.wires.gossip(data) for data in later_versions(announcement(node.task))]
    assert (set(verdicts), node.heard) == ({GossipVerdict.IGNORE}, [])
    assert await node.wires.gossip(b"not a message") == GossipVerdict.REJECT


def make_exact(node):
    state = node.chain.state
    task = replace(node.task, terms=replace(node.task.terms, spec_hash=EXACT.hash))
    state.tasks[task.id] = state.open_tasks[task.id] = task
    return announcement(task, spec=EXACT)


async def test_an_exact_task_is_never_passed_on_where_the_first_release_listens(node, monkeypatch):
    sealed, services = make_exact(node), node.wires.services
    with monkeypatch.context() as patch:
        patch.setattr(ExactAnnouncement, "TAG", Announcement.TAG)
        mislabelled = make_exact(node)

    for data in (sealed, mislabelled):
        assert await node.wires.gossip(data) == GossipVerdict.REJECT
    assert await node.wires.gossip(sealed, ExactAnnouncement) == GossipVerdict.ACCEPT
    assert node.heard == [node.task.id]
    assert await services[ExactAnnouncement.TAG](b"", node.task.id) == sealed
    with pytest.raises(PeerError, match="another kind"):
        await services[Announcement.TAG](b"", node.task.id)


async def test_an_exact_announcement_that_no_neighbour_forwards_is_pulled(node, autojump_clock):
    node.wires.replies["requester"] = make_exact(node)
    await trio.sleep(PULL_AFTER_S + 1)

    assert node.heard == [node.task.id]
