from msgspec.structs import replace

from node.store import replay_key
from node.store.replay_key import decrypt, encrypt, unwrap_key, wrap_key
from protocol.codec import encode
from protocol.hashing import digest

KEY, ROWS = digest("a key"), digest("some rows")


def test_only_the_same_rows_unwrap_the_key_and_at_the_stated_cost(monkeypatch):
    monkeypatch.setattr(replay_key, "MEMORY_MIB", 2)
    wrapped = wrap_key(KEY, ROWS)
    monkeypatch.undo()

    assert unwrap_key(wrapped, ROWS) == KEY
    assert unwrap_key(wrapped, digest("other rows")) is None
    assert unwrap_key(replace(wrapped, memory_mib=1), ROWS) is None
    assert KEY[:8] not in encode(wrapped)


def test_two_texts_share_no_keystream_and_damage_is_seen():
    one, other = encrypt(KEY, bytes(64)), encrypt(KEY, bytes(63) + b"1")

    assert one[-64:-32] != other[-64:-32]
    assert decrypt(KEY, one) == bytes(64)
    assert [decrypt(ROWS, one), decrypt(KEY, one[:-1]), decrypt(KEY, b"")] == [None] * 3
