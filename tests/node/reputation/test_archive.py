from types import SimpleNamespace

import pytest
import trio

from node.net.interface import GossipVerdict
from node.peer.messenger import Messenger
from node.reputation import archive as archive_module
from node.reputation import exchange as exchange_module
from node.reputation.archive import AttestationStore, StoredAttestation
from node.reputation.exchange import AttestationExchange, SyncCursor
from node.store.database import Database
from protocol.attestations import Attestation, AttestationPage, ChainBehindError, Conduct
from protocol.codec import encode
from protocol.errors import LocalError, PeerError
from protocol.messages import seal
from protocol.reputation import KEPT_OF_A_PAIR, Reputation, Score
from protocol.votes import Verdict
from tests.node.markets import add_task, address, state_with
from tests.protocol.samples import NETWORK, flipped, keys_of, later_versions


@pytest.fixture
def state():
    return state_with("me", "anchor", "trainer", "stranger")


@pytest.fixture
def database(tmp_path):
    return Database(tmp_path / "state.sqlite")


def archive_on(database, state):
    return AttestationStore(
        database, state, NETWORK, Reputation(address("me"), [address("anchor")])
    )


def praise(task, author="anchor", work=1, network=NETWORK):
    attestation = Attestation(task.id, 0, task.trainer, Conduct.DELIVERED, work)
    return seal(attestation, keys_of(author), network)


def delivered(state):
    return add_task(state, "anchor", "trainer", outcome=Verdict.ACCEPTED)


def score(archive):
    return archive.reputation.score(address("trainer"))


def test_a_duplicate_counts_once_and_a_restart_loses_nothing(database, state):
    archive, sealed = archive_on(database, state), praise(delivered(state))

    assert [archive.take(sealed), archive.take(sealed)] == [True, False]
    assert score(archive).successes == 1
    assert score(archive_on(database, state)) == score(archive)


def test_what_a_full_disk_lost_is_taken_when_it_comes_again(database, state, monkeypatch):
    archive, sealed = archive_on(database, state), praise(delivered(state))

    def full(*_):
        raise LocalError("The disk is full.")

    with monkeypatch.context() as patch, pytest.raises(LocalError):
        patch.setattr(database, "put", full)
        archive.take(sealed)
    assert archive.take(sealed)
    assert archive.page(0).sealed == (sealed,)


def test_what_is_forged_or_untrue_is_neither_counted_nor_stored(database, state):
    archive, task = archive_on(database, state), delivered(state)
    rejected = add_task(state, "anchor", "trainer", outcome=Verdict.FORGED)
    unreal = SimpleNamespace(id=bytes(32), trainer=task.trainer)
    cases = {
        "signature is wrong": flipped(praise(task), -20),
        "another network": praise(task, network=bytes(32)),
        "not between the attempt's parties": praise(task, "stranger"),
        "no proven identity": praise(task, "unregistered"),
        "contradicts the chain": praise(rejected),
        "names no attempt": praise(unreal),
        "too long": bytes(513),
    }
    for reason, sealed in cases.items():
        with pytest.raises(PeerError, match=reason):
            archive.take(sealed)

    assert (score(archive), database.all(StoredAttestation)) == (Score(), [])


def test_an_attestation_ahead_of_the_chain_can_be_taken_later(database, state):
    archive, task = archive_on(database, state), delivered(state)
    del state.tasks[task.id]
    with pytest.raises(ChainBehindError):
        archive.take(praise(task))
    state.tasks[task.id] = task
    assert archive.take(praise(task))


def test_two_statements_on_one_attempt_void_both_and_are_passed_on(database, state):
    archive, task = archive_on(database, state), delivered(state)
    first, second, third = (praise(task, work=work) for work in (1, 2, 3))

    assert list(map(archive.take, (first, second, third, first))) == [True, True, False, False]
    assert score(archive) == score(archive_on(database, state)) == Score()
    assert archive.page(0).sealed == (first, second)


def test_storage_is_bounded(database, state, monkeypatch):
    monkeypatch.setattr(archive_module, "MAX_CONTRADICTIONS", 2)
    archive = archive_on(database, state)
    for _ in range(4):
        task = delivered(state)
        archive.take(praise(task, work=1))
        archive.take(praise(task, work=2))
    honest = [praise(delivered(state)) for _ in range(KEPT_OF_A_PAIR + 3)]
    for sealed in honest:
        archive.take(sealed)

    assert not archive.take(honest[0])
    assert len(database.all(StoredAttestation)) == 2 * 2 + KEPT_OF_A_PAIR


def exchange_on(database, state, answer):
    async def request(_peer, _service, data):
        return await answer(b"", data)

    chain = SimpleNamespace(state=state, changed=trio.sleep_forever)
    network = SimpleNamespace(serve=lambda *_: None, request=request)
    file = SimpleNamespace(id=NETWORK, trusted=[address("anchor")], bootstrap=[])
    messenger = Messenger(keys_of("me"), NETWORK, network, state)
    return AttestationExchange(chain, network, messenger, None, database, file)


async def test_a_pull_pages_through_a_peer_and_resumes(database, state, tmp_path, monkeypatch):
    monkeypatch.setattr(archive_module, "PAGE_ATTESTATIONS", 2)
    theirs, pages = archive_on(Database(tmp_path / "theirs"), state), []

    async def answer(_caller, data):
        pages.append(
            theirs.page(exchange_module.decode(data, exchange_module.AttestationQuery).after)
        )
        return encode(pages[-1])

    for count in (5, 1):
        for _ in range(count):
            theirs.take(praise(delivered(state)))
        restarted = exchange_on(database, state, answer)
        await restarted.pull(bytes(32))

    assert [len(page.sealed) for page in pages] == [2, 2, 1, 0, 1, 0]
    assert restarted.view().score(address("trainer")).successes == pytest.approx(6, rel=1e-3)


async def test_a_peer_that_pages_for_ever_is_cut_off(database, state):
    asked = []

    async def answer(_caller, data):
        asked.append(data)
        return encode(AttestationPage((b"junk",), 0, 0))

    await exchange_on(database, state, answer).pull(bytes(32))
    assert len(asked) == exchange_module.MAX_PAGES


async def test_the_bookmark_waits_for_a_chain_that_is_behind(database, state, autojump_clock):
    async def answer(_caller, _data):
        return encode(AttestationPage((b"of a later block",), 7, state.head.block + 1))

    with trio.move_on_after(60):
        await exchange_on(database, state, answer).pull(bytes(32))
    assert database.all(SyncCursor) == []


async def test_a_later_releases_attestation_is_ignored_and_a_damaged_one_rejected(database, state):
    exchange, sealed = exchange_on(database, state, None), praise(delivered(state))

    verdicts = [await exchange._validate(data) for data in later_versions(sealed)]
    assert (set(verdicts), database.all(StoredAttestation)) == ({GossipVerdict.IGNORE}, [])
    assert await exchange._validate(sealed[:-1]) == GossipVerdict.REJECT
