import signal
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest

from bootstrap.chain.folder import open_store
from contracts.rpc import connect, take_from_faucet
from protocol.errors import LocalError, UserError
from tests.chains import ROOT, chain_command, embedded_chain, embedded_chain_process, wait_until

SOMEONE = "0x" + "12" * 20


def test_a_killed_chain_resumes_with_everything_kept(tmp_path):
    flags = ("--faucet", "--time-travel", "--block-time", 3600)
    with embedded_chain_process(tmp_path, *flags) as (process, url):
        w3 = connect(url)
        chain_id = w3.eth.chain_id
        payment = {"from": w3.eth.accounts[0], "to": SOMEONE, "value": 1}
        mined = w3.eth.send_transaction(payment)
        w3.provider.make_request("evm_increaseTime", [1000])
        w3.provider.make_request("evm_mine", [])
        receipt, block = w3.eth.get_transaction_receipt(mined), w3.eth.get_block("latest")
        waiting = w3.eth.send_transaction(payment)
        process.kill()

    with embedded_chain(tmp_path) as url:
        w3 = connect(url)
        assert w3.eth.chain_id == chain_id
        assert w3.eth.get_block(block["number"]) == block
        assert w3.eth.get_transaction_receipt(mined) == receipt
        assert w3.eth.wait_for_transaction_receipt(waiting)["status"] == 1
        assert w3.eth.get_balance(SOMEONE) == 2
        assert not w3.eth.accounts


def test_a_running_chain_mines_and_holds_its_folder(tmp_path):
    with embedded_chain(tmp_path, "--faucet") as url:
        w3 = connect(url)
        second = subprocess.run(chain_command(tmp_path), cwd=ROOT, capture_output=True, text=True)
        assert second.returncode == 1
        assert second.stderr.startswith(f"{tmp_path} is in use")
        take_from_faucet(w3, SOMEONE, 1)
        height = w3.eth.block_number
        wait_until(lambda: w3.eth.block_number > height)
        assert w3.eth.get_block("latest")["timestamp"] <= time.time()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, "end of input"])
def test_the_chain_stops_quietly(tmp_path, how):
    with embedded_chain_process(tmp_path, stderr=subprocess.STDOUT) as (process, _):
        if how == "end of input":
            process.stdin.close()
        else:
            process.send_signal(how)
        assert process.wait(60) == 0
        assert process.stdout.read() == b""


def test_each_new_chain_has_its_own_id_and_a_private_key_file(tmp_path):
    with open_store(tmp_path / "a") as one, open_store(tmp_path / "b") as other:
        assert one.setting("chain_id") != other.setting("chain_id")
    assert (tmp_path / "a" / "faucet.key").stat().st_mode & 0o777 == 0o600


def test_another_format_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "chain.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(UserError, match="format 99"), open_store(tmp_path):
        pass


def test_a_damaged_database_is_reported(tmp_path):
    (tmp_path / "chain.sqlite").write_text("not a database" * 100)
    with pytest.raises(LocalError, match="Cannot open the chain"), open_store(tmp_path):
        pass
