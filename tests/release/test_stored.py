"""What each release stored opens whole with today's code, with no node running."""

import signal
import sys
from contextlib import closing
from subprocess import CompletedProcess

import pytest

from contracts.binding import decode_event
from node.cli.main import main
from node.store.database import Database
from node.store.home import Home
from protocol.codec import encode
from tests.chains import ROOT
from tests.release.devnet import Peertune, query, unpack
from tests.release.pins import changed_answers, changed_values, read_pin
from tests.release.surface import tagged_record
from tests.release.tour import Tour


@pytest.fixture(scope="module")
def folder(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp(release.name)
    unpack(release, folder)
    return folder


@pytest.fixture(scope="module")
def homes(release, folder):
    return {
        name: Home(folder / "devnet" / name) for name in read_pin(release, "release")["addresses"]
    }


def test_each_home_keeps_its_address(release, homes):
    addresses = {name: home.existing_key().address for name, home in homes.items()}
    assert addresses == read_pin(release, "release")["addresses"]


def test_every_stored_record_is_found_and_decoded(release, homes):
    seen = set()
    for home in homes.values():
        stored = {}
        for tag, body in query(home.database_file, "SELECT kind, body FROM records ORDER BY key"):
            stored.setdefault(tag, []).append(body)
        with closing(Database(home.database_file)) as database:
            found = {tag: list(map(encode, database.all(tagged_record(tag)))) for tag in stored}
        assert found == stored
        seen |= stored.keys()
    sent = read_pin(release, "messages")["sealed"].keys()
    assert seen == read_pin(release, "tagged_records").keys() - sent


def test_every_stored_chain_event_is_decoded(homes):
    for home in homes.values():
        ((count,),) = query(home.database_file, "SELECT count(*) FROM logs")
        with closing(Database(home.database_file)) as database:
            assert len(list(map(decode_event, database.logs()))) == count > 0


@pytest.fixture
def peertune(folder, monkeypatch, capsys):
    """The command line in this process, which saves each command seconds of imports."""
    peertune = Peertune(ROOT, folder)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for name in ("PEERTUNE_HOME", "PEERTUNE_PASSPHRASE_FILE"):
        monkeypatch.setenv(name, peertune.environment[name])

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["peertune", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return CompletedProcess(arguments, ended.value.code or 0, *capsys.readouterr())

    peertune.run = run
    return peertune


def test_receipts_verify_and_keys_open(release, peertune):
    tour = Tour(peertune, read_pin(release, "release")).without_a_node()
    released = read_pin(release, "without_a_node")
    assert changed_answers(released, tour.notes()) == []
    assert changed_values(released["values"], tour.values) == []
    assert all(tour.last[f"verify: {name}"]["valid"] for name in ("finished", "rounds", "openai"))
