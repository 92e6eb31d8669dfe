from io import BytesIO

import pytest

from node.common.files import LENGTH_BYTES, atomic_writer, frame, read_frame, write_atomically
from protocol.errors import PeerError
from protocol.messages import Bid, Want

BID = Bid(b"t" * 32, 5)
FRAME = frame(BID)


def test_a_file_is_written_with_its_folders_for_its_owner_only(tmp_path):
    path = tmp_path / "a" / "b" / "file"
    write_atomically(path, b"data")
    assert path.read_bytes() == b"data"
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(path.parent.iterdir()) == [path]


def test_the_old_file_stays_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with atomic_writer(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"


def test_an_interrupted_write_leaves_no_trace(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_writer(tmp_path / "file") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []


def test_a_link_is_replaced_and_not_written_through(tmp_path):
    (tmp_path / "target").write_bytes(b"kept")
    (tmp_path / "link").symlink_to("target")
    write_atomically(tmp_path / "link", b"new")
    assert (tmp_path / "target").read_bytes() == b"kept"


def test_frames_read_back_in_order():
    other = Bid(b"u" * 32, 2**100)
    file = BytesIO(FRAME + frame(other))
    assert [read_frame(file, Bid, 1000) for _ in range(2)] == [BID, other]


def test_a_frame_over_the_limit_is_refused_unread():
    size = len(FRAME) - LENGTH_BYTES
    assert read_frame(BytesIO(FRAME), Bid, size) == BID
    file = BytesIO(FRAME)
    with pytest.raises(PeerError, match="over the limit"):
        read_frame(file, Bid, size - 1)
    assert file.tell() == LENGTH_BYTES


def test_a_frame_cut_anywhere_is_refused():
    for size in range(len(FRAME)):
        with pytest.raises(PeerError, match="ends before its Bid"):
            read_frame(BytesIO(FRAME[:size]), Bid, 1000)


def test_a_frame_of_another_kind_is_refused():
    with pytest.raises(PeerError, match="malformed Want"):
        read_frame(BytesIO(FRAME), Want, 1000)
