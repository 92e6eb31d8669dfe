import sqlite3
from contextlib import closing

import pytest

from contracts.binding import Log
from node.store.database import MAX_SYNC_POINTS, Database, SyncPoint
from protocol.codec import TaggedRecord
from protocol.errors import LocalError


class Note(TaggedRecord, frozen=True):
    TAG = "Note"

    text: str


class Other(TaggedRecord, frozen=True):
    TAG = "Other"

    text: str


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.sqlite"


@pytest.fixture
def database(path):
    with closing(Database(path)) as database:
        yield database


def log(block, index):
    return Log(block, index, b"t" * 32, b"topics", b"data")


def sync_point(block):
    return SyncPoint(block, bytes([block]) * 32)


def test_what_is_stored_is_there_for_the_next_process(database, path):
    database.put("a", Note("kept"))
    database.add_logs([log(1, 0)], sync_point(1))
    with closing(Database(path)) as again:
        assert (again.get(Note, "a"), list(again.logs())) == (Note("kept"), [log(1, 0)])


def test_only_its_owner_can_read_it(database, path):
    database.put("a", Note("a vote's salt"))
    assert {each.stat().st_mode & 0o777 for each in path.parent.iterdir()} == {0o600}


def test_a_record_is_replaced_by_one_of_its_own_kind_and_key(database):
    for key, record in [("a", Note("old")), ("a", Note("new")), ("a", Other("other"))]:
        database.put(key, record)
    assert (database.all(Note), database.all(Other)) == ([Note("new")], [Other("other")])


def test_get_needs_the_whole_key(database):
    database.put("ab", Note("ab"))
    assert database.get(Note, "a") is None


@pytest.mark.parametrize(
    ("prefix", "start", "keys"),
    [
        ("a/", "", ["a/1", "a/2", "a/🙂"]),
        ("a/", "2", ["a/2", "a/🙂"]),
        ("", "a0", ["a0", "b/1"]),
        ("%", "", []),
        ("A", "", []),
    ],
)
def test_records_are_listed_by_literal_prefix_in_key_order(database, prefix, start, keys):
    for key in ("b/1", "a/2", "a/🙂", "a0", "a/1", "a"):
        database.put(key, Note(key))
    assert [note.text for note in database.all(Note, prefix, start)] == keys


def test_logs_come_back_in_the_chains_order(database):
    database.add_logs([log(10, 0), log(9, 11), log(9, 2)], sync_point(10))
    assert list(database.logs()) == [log(9, 2), log(9, 11), log(10, 0)]


def test_a_batch_of_logs_is_stored_whole_or_not_at_all(database):
    database.add_logs([log(1, 0)], sync_point(1))
    with pytest.raises(LocalError):
        database.add_logs([log(2, 0), log(1, 0)], sync_point(2))
    assert (list(database.logs()), database.sync_points()) == ([log(1, 0)], [sync_point(1)])


def test_only_the_newest_anchors_are_kept_and_they_go_with_their_logs(database):
    for block in range(MAX_SYNC_POINTS + 2):
        database.add_logs([log(block, 0)], sync_point(block))
    assert database.sync_points() == [
        sync_point(block) for block in range(MAX_SYNC_POINTS + 1, 1, -1)
    ]
    assert database.drop_logs_after(2) == MAX_SYNC_POINTS - 1
    assert ([each.block for each in database.logs()], database.sync_points()) == (
        [0, 1, 2],
        [sync_point(2)],
    )


def test_a_file_that_is_no_database_is_named_and_left_alone(path):
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(LocalError, match=r"state\.sqlite: file is not a database"):
        Database(path)
    assert path.read_bytes() == b"not a database" * 100


def test_a_damaged_record_is_not_blamed_on_a_peer(database, path):
    database.put("a", Note("fine"))
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE records SET body = x'c1'")
    with pytest.raises(LocalError, match="malformed Note"):
        database.get(Note, "a")
