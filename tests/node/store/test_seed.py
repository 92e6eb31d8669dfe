"""`peertune key`: no command loses a key, and a locked one opens only with its passphrase."""

import json

import nacl.exceptions
import pytest
from click.testing import CliRunner

from node.cli.main import peertune
from node.store import seed as seed_module
from node.store.home import Home
from node.store.passphrase import VARIABLE
from protocol.errors import LocalError, UserError
from protocol.identity import Keys

LOCKED_BY_VERSION_1 = (
    '{"version":1,"address":"0x6887119EA391f0D0Cb7606842d9F0Acf7Ba0D399","salt":"JJC+GFuZ1r+37O'
    'JdXYwvbw==","box":"2kVuSvC5keA4sBimzNXkPtqUC7Dp8gFf6vcI1ZlMsWW0JFBGI2cJcxtZ+kkConlvm3tDK0a'
    'flLTXFGL0k4L9aZttMw/OdHyr"}'
)


def run(home, *arguments):
    arguments = [*map(str, arguments), "--home", str(home.path), "--json"]
    return json.loads(CliRunner().invoke(peertune, arguments, catch_exceptions=False).stdout)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(seed_module, "_MEMORY_BYTES", 2**16)
    home = Home(tmp_path / "home")
    home.seed()
    return home


@pytest.fixture
def phrase(tmp_path, monkeypatch):
    path = tmp_path / "phrase"
    path.write_text("caf\u00e9 au lait\n")
    monkeypatch.setenv(VARIABLE, str(path))
    return path


def test_a_key_locked_by_version_1_still_opens(tmp_path, phrase):
    (tmp_path / "seed").write_text(LOCKED_BY_VERSION_1)
    assert Home(tmp_path).seed() == bytes(range(32))


def test_a_passphrase_can_be_set_changed_and_removed(home, phrase, tmp_path):
    seed = home.seed()
    assert run(home, "key", "passphrase", "--from-file", phrase)["has_passphrase"]
    assert seed.hex() not in home.seed_file.read_text()
    assert home.seed_file.stat().st_mode & 0o777 == 0o600
    phrase.write_text("cafe\u0301 au lait\r\n", "utf-8-sig")
    assert home.seed() == seed

    (tmp_path / "new").write_text("another")
    run(home, "key", "passphrase", "--from-file", tmp_path / "new")
    with pytest.raises(UserError, match="not the passphrase"):
        run(home, "key", "passphrase", "--remove")
    phrase.write_text("another")
    run(home, "key", "passphrase", "--remove")
    assert home.seed_file.read_text() == seed.hex() + "\n"


def test_only_the_address_can_be_had_without_the_passphrase(home, phrase, monkeypatch):
    address = Keys(home.seed()).address
    run(home, "key", "passphrase", "--from-file", phrase)
    monkeypatch.delenv(VARIABLE)
    assert run(home, "wallet", "address") == {"address": address}
    with pytest.raises(UserError, match=VARIABLE):
        run(home, "key", "passphrase", "--remove")


@pytest.mark.parametrize("content", [b"", b"\n", b"x" * 1025, b"\xff"])
def test_an_unusable_passphrase_locks_nothing(home, phrase, content):
    phrase.write_bytes(content)
    with pytest.raises(UserError, match="passphrase"):
        run(home, "key", "passphrase", "--from-file", phrase)
    assert not home.key().is_locked


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"address": Keys(bytes(32)).address}, "another address"),
        ({"version": 2, "more": 1}, "version 2"),
        ({"salt": "AAAA"}, "damaged"),
        ({"box": ""}, "not the passphrase"),
    ],
)
def test_a_changed_locked_key_is_refused(home, phrase, change, cause):
    run(home, "key", "passphrase", "--from-file", phrase)
    home.seed_file.write_text(json.dumps(json.loads(home.seed_file.read_text()) | change))
    with pytest.raises(UserError, match=cause):
        home.seed()


@pytest.mark.parametrize("locked", [False, True])
def test_a_backup_restores_into_a_new_home(home, phrase, tmp_path, locked):
    if locked:
        run(home, "key", "passphrase", "--from-file", phrase)
    backup, other = tmp_path / "backup", Home(tmp_path / "other")
    saved = run(home, "key", "backup", backup)
    assert backup.stat().st_mode & 0o777 == 0o600
    assert run(other, "key", "restore", backup) == saved
    assert (other.seed(), other.key().is_locked) == (home.seed(), locked)


def test_no_key_is_overwritten(home, tmp_path):
    other, backup = Home(tmp_path / "other"), tmp_path / "backup"
    with pytest.raises(UserError, match="no key yet"):
        run(other, "key", "backup", backup)
    seeds = home.seed(), other.seed()
    run(home, "key", "backup", backup)
    with pytest.raises(UserError, match="exists"):
        run(other, "key", "backup", backup)
    with pytest.raises(UserError, match="would be lost"):
        run(other, "key", "restore", backup)
    assert (bytes.fromhex(backup.read_text()), other.seed()) == seeds


def test_a_damaged_key_is_kept_beside_the_restored_one(home, tmp_path):
    seed = home.seed()
    run(home, "key", "backup", tmp_path / "backup")
    home.seed_file.write_text("abc")
    run(home, "key", "restore", tmp_path / "backup")
    assert home.seed() == seed
    assert [path.read_text() for path in home.path.glob("seed.damaged-*")] == ["abc"]


def test_a_home_that_lost_its_key_takes_no_other(home, tmp_path):
    address = run(home, "key", "backup", tmp_path / "backup")["address"]
    home.seed_file.unlink()
    with pytest.raises(UserError, match=f"the key of {address}, is missing"):
        home.seed()
    (tmp_path / "another").write_text("11" * 32)
    with pytest.raises(UserError, match=f"belongs to the key of {address}"):
        run(home, "key", "restore", tmp_path / "another")
    run(home, "key", "restore", tmp_path / "backup")
    assert home.key().address == address


def test_the_passphrase_goes_on_the_real_key(home, phrase, tmp_path):
    with pytest.raises(UserError, match="no key yet"):
        run(Home(tmp_path / "typo"), "key", "passphrase", "--from-file", phrase)
    seed = home.seed()
    home.seed_file.symlink_to(home.seed_file.rename(tmp_path / "elsewhere"))
    run(home, "key", "passphrase", "--from-file", phrase)
    assert home.seed_file.is_symlink() and home.seed() == seed
    assert seed.hex() not in (tmp_path / "elsewhere").read_text()


def test_a_lack_of_memory_is_no_wrong_passphrase(home, phrase, monkeypatch):
    def fail(*_):
        raise nacl.exceptions.RuntimeError("Unexpected failure in key derivation")

    run(home, "key", "passphrase", "--from-file", phrase)
    monkeypatch.setattr(seed_module.argon2id, "kdf", fail)
    with pytest.raises(LocalError, match="free memory"):
        home.seed()
