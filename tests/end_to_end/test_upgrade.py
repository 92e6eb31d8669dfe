"""`peertune upgrade` on the first release's devnet, which was stopped with a job half done."""

import shutil
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from bootstrap.network_file import read_network_file
from node.runtime import upgrade
from tests.chains import ROOT, wait_until
from tests.driver import call
from tests.release.devnet import (
    DEVNET,
    PATIENCE_S,
    Peertune,
    query,
    reserved_folder,
    set_clock_back,
    unpack,
)
from tests.release.pins import RELEASES, changed_answers, changed_values, read_pin
from tests.release.tour import Tour

pytestmark = pytest.mark.full
RELEASE = RELEASES[0]
UPGRADE = "upgrade", "--dir", DEVNET
_SKIP_UNBONDING = "UPDATE settings SET value = value + 700 WHERE name = 'time_offset_s'"


def versions():
    return {x.parent.name: read_network_file(x).version for x in DEVNET.rglob("network.toml")}


def kill_when_it_says(peertune, words):
    with peertune.started(*UPGRADE, "-y") as process:
        assert any(words in line for line in process.stderr)
        process.kill()
    wait_until(lambda: call(*UPGRADE).stderr.count("This will"), PATIENCE_S, poll_s=1)


def stop_after_the_first_home():
    def switch_once(home, successor):
        if 2 in versions().values():
            raise KeyboardInterrupt
        switch(home, successor)

    switch = upgrade.switch_home
    with patch.object(upgrade, "switch_home", switch_once):
        call(*UPGRADE, "-y")


@pytest.fixture(scope="module")
def seen():
    seen, facts = SimpleNamespace(), read_pin(RELEASE, "release")
    with reserved_folder() as folder:
        unpack(RELEASE, folder)
        set_clock_back()
        peertune = Peertune(ROOT, folder)
        seen.unconfirmed, seen.untouched = peertune.run(*UPGRADE), versions()
        kill_when_it_says(peertune, "Waiting for 1 open task")
        stop_after_the_first_home()
        seen.half_way, seen.refused = versions(), peertune.run("devnet", "--dir", DEVNET)
        stranger = shutil.copytree(DEVNET / "trainer-2", folder / "stranger")
        seen.upgraded, seen.again = peertune.ask(*UPGRADE, "-y"), peertune.ask(*UPGRADE, "-y")
        seen.versions = versions()

        with peertune.devnet():
            seen.reputation = peertune.ask("reputation", facts["addresses"]["trainer"])
            joining = "--bootstrap", read_network_file(DEVNET / "network.toml").bootstrap[0]
            seen.stranger = peertune.ask("upgrade", "--home", stranger, *joining, "-y")
        query(DEVNET / "chain/chain.sqlite", _SKIP_UNBONDING)
        seen.tour = Tour(peertune, facts).on_the_devnet()
        with peertune.devnet():
            seen.movements = peertune.ask("ledger", "--all")["movements"]
    return seen


def test_it_says_what_it_will_do_and_waits_for_a_yes(seen):
    assert seen.unconfirmed.returncode == 1
    assert "until its 1 open task and 1 job have ended" in seen.unconfirmed.stderr
    assert set(seen.untouched.values()) == {1}


def test_a_devnet_that_is_half_upgraded_says_how_to_finish(seen):
    assert set(seen.half_way.values()) == {1, 2}
    assert f"peertune upgrade --dir {DEVNET}" in seen.refused.stderr


def test_every_home_follows_and_a_second_run_does_nothing(seen):
    assert set(seen.versions.values()) == {2}
    assert seen.again == seen.upgraded | {"homes": []}
    assert seen.stranger["market"] == seen.upgraded["market"]


def test_the_open_task_ended_first_in_its_first_attempt(seen):
    job, checked = seen.tour.last["download: stopped"], seen.tour.last["verify: stopped"]
    assert (job["verdict"], job["attempts"], checked["checked_on_chain"]) == ("accepted", [], True)


def test_old_jobs_results_and_balances_are_unchanged(seen):
    released = read_pin(RELEASE, "on_the_devnet")["values"]
    changes = changed_values(released, seen.tour.values)
    assert [x for x in changes if not x.startswith(".check.work.estimate_wei")] == []  # It fell.


def test_on_version_2_commands_and_routes_keep_their_released_keys(seen):
    changes = changed_answers(read_pin(RELEASE, "on_the_devnet"), seen.tour.notes())
    assert [x for x in changes if not x.startswith("a result's receipt.json")] == []
    assert seen.tour.last["a result's receipt.json"]["version"] == 2


def test_reputation_survives(seen):
    assert seen.reputation["successes"] > 0


def test_old_stakes_come_back_and_nobody_pays_to_enter_again(seen):
    last_block = read_pin(RELEASE, "release")["last_block"]
    later = [x for x in seen.movements if x["block"] > last_block]
    assert "entry fee" not in {x["kind"] for x in later}
    returned = {x["account"] for x in later if x["kind"] == "stake returned"}
    assert returned >= {
        x["account"] for x in seen.movements if x["kind"] == "stake" and x not in later
    }
