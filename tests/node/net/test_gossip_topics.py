import pytest

from node.net.interface import MAX_GOSSIP_BYTES, GossipVerdict
from protocol.errors import LocalError
from tests.node.net.peers import inbox, until, until_meshed


async def test_the_same_bytes_are_delivered_again(peers):
    first, second = await peers.pair()
    received = await inbox(second)
    for count in (1, 2):
        await first.publish("news", b"again")
        await until(lambda count=count: received == [b"again"] * count)


async def test_subscribing_before_joining_works_and_topics_stay_apart(peers):
    first, second = await peers.start(0), await peers.start(1)
    news, sport = await inbox(second, "news"), await inbox(second, "sport")
    await second.join(first.addresses())
    await first.publish("news", b"n")
    await first.publish("sport", b"s")
    await until(lambda: (news, sport) == ([b"n"], [b"s"]))


async def test_only_accepted_messages_are_forwarded(peers, no_lookup_on_joining, caplog):
    middle, sender = await peers.pair()
    receiver = await peers.start(2, join=middle)
    validated = []

    async def validate(data):
        validated.append(data)
        return GossipVerdict[data.decode()]

    await middle.subscribe("news", validate)
    received = await inbox(receiver)
    await until_meshed(middle, 2)
    for data in (b"IGNORE", b"REJECT", b"raises"):
        await sender.publish("news", data)
    await until(lambda: len(validated) == 3)
    await sender.publish("news", b"ACCEPT")
    await until(lambda: received)
    assert received == [b"ACCEPT"]
    assert "The handler of topic news failed" in caplog.text


async def test_an_oversize_message_is_neither_sent_nor_received(peers):
    first, second = await peers.pair()
    received = await inbox(second)
    await inbox(first)
    await until_meshed(first, 1)
    with pytest.raises(LocalError, match="over the limit"):
        await first.publish("news", bytes(MAX_GOSSIP_BYTES + 1))
    await first.gossip.pubsub.publish("news", bytes(MAX_GOSSIP_BYTES + 1))
    await first.publish("news", bytes(MAX_GOSSIP_BYTES))
    await until(lambda: received)
    assert received == [bytes(MAX_GOSSIP_BYTES)]
