import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

from node.store.home import Home
from protocol.errors import UserError

HOLD_THE_LOCK = """
import sys, pathlib
from node.store.home import Home
with Home(pathlib.Path(sys.argv[1])).locked():
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path / "home")
    home.seed()
    return home


def mode(path):
    return path.stat().st_mode & 0o777


def test_naming_a_home_does_not_make_one(tmp_path):
    assert not Home(tmp_path / "home").path.exists()


def test_a_home_keeps_its_own_seed(home, tmp_path):
    assert len(home.seed()) == 32
    assert Home(home.path).seed() == home.seed() != Home(tmp_path / "other").seed()


def test_only_its_owner_can_read_a_new_home(home):
    assert (mode(home.path), mode(home.path / "seed")) == (0o700, 0o600)


@pytest.mark.parametrize(("files", "expected"), [([], 0o700), (["notes.txt"], 0o755)])
def test_an_existing_folder_is_made_private_only_if_it_is_empty(tmp_path, files, expected):
    tmp_path.chmod(0o755)
    for name in files:
        (tmp_path / name).touch()
    Home(tmp_path).seed()
    assert mode(tmp_path) == expected


def test_commands_that_start_together_in_a_new_home_get_one_seed(tmp_path):
    together = Barrier(6)

    def seed(_):
        together.wait()
        return Home(tmp_path / "home").seed()

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(seed, range(6)))) == 1


def test_a_seed_restored_by_a_windows_editor_is_the_same_seed(home):
    seed = home.seed()
    (home.path / "seed").write_text(seed.hex().upper() + "\r\n", "utf-8-sig")
    assert home.seed() == seed


@pytest.mark.parametrize("data", [b"", b"ab" * 31, b"ab" * 33, b"zz" * 32, b"\xff" * 32])
def test_a_damaged_seed_is_reported_and_never_replaced(home, data):
    (home.path / "seed").write_bytes(data)
    with pytest.raises(UserError, match="seed is damaged"):
        home.seed()
    assert (home.path / "seed").read_bytes() == data


def test_a_seed_that_cannot_be_read_is_reported(home):
    (home.path / "seed").unlink()
    (home.path / "seed").mkdir()
    with pytest.raises(UserError, match=r"Cannot use .*seed"):
        home.seed()


def test_a_newer_home_is_neither_read_nor_run(home):
    (home.path / "home.json").write_text('{"version": 2}')
    with pytest.raises(UserError, match="version 2 home"):
        home.seed()
    with pytest.raises(UserError, match="Upgrade peertune"), home.locked():
        pass


@pytest.mark.parametrize("data", [b"", b"[]", b"{}", b"7", b"\xff"])
def test_another_programs_home_json_is_reported(home, data):
    (home.path / "home.json").write_bytes(data)
    with pytest.raises(UserError, match="not a peertune home's file"):
        home.seed()


def test_a_file_is_not_a_home(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="as a home"):
        Home(tmp_path / "file").seed()


def test_an_unknown_users_folder_is_not_a_home():
    with pytest.raises(UserError, match="as a home"):
        Home(Path("~no-such-user/home"))


def test_a_second_node_is_refused_until_the_first_stops(home):
    with home.locked(), pytest.raises(UserError, match="Another node"), Home(home.path).locked():
        pass
    with Home(home.path).locked():
        pass


def test_a_killed_node_leaves_its_home_unlocked(home):
    command = [sys.executable, "-c", HOLD_THE_LOCK, home.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as node:
        node.stdout.readline()
        with pytest.raises(UserError, match="Another node"), home.locked():
            pass
        node.kill()
    with home.locked():
        pass
