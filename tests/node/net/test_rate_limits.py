"""The bookkeeping behind each limit, on a virtual clock."""

from contextlib import ExitStack

import pytest
import trio

from node.net import connection_gater
from node.net.connection_gater import ConnectionGater
from node.net.gossip import scoring
from node.net.gossip.scoring import AuthorRateLimiter, HandlerSlots, PeerScores
from node.net.rate_limits import MAX_TRACKED, BoundedMap, Rate, RateLimiter
from protocol.errors import PeerError


def test_a_table_forgets_the_key_written_longest_ago():
    table = BoundedMap()
    for key in (*range(MAX_TRACKED), 0):
        table.put(key, None)
    assert 1 in table
    table.put("one more", None)
    assert (0 in table, 1 in table, 2 in table) == (True, False, True)


class TestRateLimiter:
    async def test_a_burst_then_the_rate_for_each_key(self, mock_clock):
        limiter = RateLimiter(Rate(per_s=2, burst=5))
        assert [limiter.try_acquire("a") for _ in range(7)] == [True] * 5 + [False] * 2
        assert limiter.try_acquire("b")
        mock_clock.jump(1)
        assert [limiter.try_acquire("a") for _ in range(3)] == [True, True, False]
        mock_clock.jump(1000)
        assert limiter.available("a") == 5

    async def test_pacing_waits_only_beyond_the_burst(self, autojump_clock):
        limiter, times = RateLimiter(Rate(per_s=2, burst=5)), []
        for amount in (5, 1, 4):
            await limiter.acquire("a", amount)
            times.append(trio.current_time())
        assert times == [0, 0.5, 2.5]

    async def test_a_cancelled_wait_leaves_no_debt(self, autojump_clock):
        limiter = RateLimiter(Rate(per_s=1, burst=1))
        with trio.move_on_after(1):
            await limiter.acquire("a", 100)
        assert limiter.available("a") == 1


class TestConnectionGater:
    @pytest.mark.parametrize(
        ("crowd", "same", "other"),
        [
            ("192.0.2.7", "::ffff:192.0.2.7", "192.0.2.8"),
            ("2001:db8::1", "2001:db8::ffff:2", "2001:db8:0:1::1"),
        ],
    )
    async def test_connections_from_one_address(self, mock_clock, crowd, same, other):
        gater = ConnectionGater()
        with ExitStack() as inside:
            for _ in range(connection_gater.MAX_INBOUND_PER_ADDRESS):
                inside.enter_context(gater.admitted(crowd))
            with pytest.raises(PeerError, match="has 64 connections"), gater.admitted(same):
                pass
            inside.enter_context(gater.admitted(other))
        with gater.admitted(same):
            pass

    async def test_handshakes_from_one_address(self, mock_clock):
        gater, rate = ConnectionGater(), connection_gater.HANDSHAKES_PER_ADDRESS
        for allowed in (rate.burst, rate.per_s):
            for _ in range(allowed):
                with gater.admitted("192.0.2.7"):
                    pass
            with pytest.raises(PeerError, match="too often"), gater.admitted("192.0.2.7"):
                pass
            mock_clock.jump(1)

    @pytest.mark.parametrize("loopback", ["127.0.0.1", "::1"])
    async def test_loopback_is_held_only_to_the_total(self, mock_clock, loopback):
        gater = ConnectionGater()
        with ExitStack() as inside:
            for _ in range(connection_gater.MAX_INBOUND):
                inside.enter_context(gater.admitted(loopback))
            with pytest.raises(PeerError, match="inbound connections"), gater.admitted(loopback):
                pass


class TestScores:
    async def test_a_peer_is_graylisted_until_its_penalty_has_decayed(self, mock_clock):
        scores = PeerScores()
        for _ in range(scoring.GRAYLIST_ABOVE):
            scores.penalise(b"a")
        assert not scores.is_graylisted(b"a")
        scores.penalise(b"a")
        assert (scores.is_graylisted(b"a"), scores.is_graylisted(b"b")) == (True, False)
        mock_clock.jump(3 * scoring.PENALTY_HALF_LIFE_S)
        assert (scores.penalty(b"a"), scores.is_graylisted(b"a")) == (9 / 8, True)
        mock_clock.jump(scoring.PENALTY_HALF_LIFE_S)
        assert not scores.is_graylisted(b"a")
        scores.penalise(b"a")
        assert not scores.is_graylisted(b"a")

    async def test_a_fault_every_half_minute_never_adds_up(self, mock_clock):
        scores = PeerScores()
        for _ in range(1000):
            scores.penalise(b"a")
            assert not scores.is_graylisted(b"a")
            mock_clock.jump(30)


async def test_crowded_handler_slots_keep_no_newcomer_waiting(autojump_clock):
    slots = HandlerSlots()

    async def all_it_can_get(peer):
        count = 0
        with trio.move_on_after(1):
            while True:
                await slots.acquire(peer)
                count += 1
        return count

    assert [await all_it_can_get(bytes([n])) for n in range(12)] == [8] * 9 + [2, 1, 1]
    for _ in range(8):
        slots.release(b"\0")
    assert await all_it_can_get(b"new") == 8


async def test_replays_do_not_use_up_an_authors_share(mock_clock):
    authors = AuthorRateLimiter()

    def taken(numbers):
        count = 0
        for number in numbers:
            if authors.has_room(b"a", number):
                authors.count(b"a", number)
                count += 1
        return count

    assert taken([10_000]) == 1
    assert taken(range(1000)) == scoring.AUTHOR_OLD_MESSAGES.burst
    assert taken(range(10_001, 11_000)) == scoring.AUTHOR_MESSAGES.burst - 1
    mock_clock.jump(1)
    assert taken(range(11_000, 12_000)) == scoring.AUTHOR_MESSAGES.per_s
