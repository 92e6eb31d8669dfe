"""A whole node on anvil, whose blocks can be replaced."""

import subprocess

import pytest

from bootstrap.deploy import deploy
from bootstrap.network_file import NetworkFile
from contracts.binding import decode_event
from contracts.rpc import connect, take_from_faucet
from contracts.sender import Sender
from node.chain.follower import reader_for
from node.store.home import Home
from protocol.money import COIN
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from tests.chains import anvil_chain, wait_until
from tests.end_to_end.network import run_json, started
from tests.protocol.samples import keys_of

pytestmark = pytest.mark.full


def undo_blocks_after(w3, block):
    """Their transactions are dropped too, as if no miner of the new branch had seen them."""
    w3.manager.request_blocking("evm_setIntervalMining", [0])
    w3.manager.request_blocking("anvil_reorg", [w3.eth.block_number - block, []])
    w3.manager.request_blocking("evm_setIntervalMining", [1])


def test_a_transaction_that_is_undone_before_it_is_confirmed_is_mined_again(monkeypatch):
    with anvil_chain() as url:
        w3, payee = connect(url), "0x" + "12" * 20
        sender = Sender(w3, b"\x01" * 32)
        take_from_faucet(w3, sender.address, COIN)
        find, undone = w3.eth.get_transaction_receipt, []

        def find_then_undo(transaction_hash):
            receipt = find(transaction_hash)
            if not undone:
                undone.append(receipt)
                undo_blocks_after(w3, receipt["blockNumber"] - 1)
                assert w3.eth.get_balance(payee) == 0
            return receipt

        monkeypatch.setattr(w3.eth, "get_transaction_receipt", find_then_undo)
        receipt = sender.send(payee, value_wei=5, confirmations=6)
        assert receipt["blockHash"] != undone[0]["blockHash"]
        assert w3.eth.get_balance(payee) == 5


def test_after_a_reorg_a_node_takes_a_lost_seat_again_but_not_one_that_it_gave_up(gpt2, tmp_path):
    home = Home(tmp_path / "home")
    with anvil_chain() as url:
        w3 = connect(url)
        deployer = Sender(w3, b"\x01" * 32)
        for address in (deployer.address, home.key().address):
            take_from_faucet(w3, address, 100 * COIN)
        at = deploy(deployer, DEVNET_RULES)
        where = (url, w3.eth.chain_id, at.market, at.block, at.block_hash)
        network = NetworkFile(1, *where, False, (), DEVNET_TARIFF, confirmations=1)
        (tmp_path / "network.toml").write_text(network.to_toml())
        reader, before = reader_for(network), w3.eth.block_number

        flags = ["--join", tmp_path / "network.toml", "--verifier", "--model", gpt2]
        with started("node", "--home", home.path, *flags, stderr=subprocess.PIPE) as node:
            assert any("Ready as" in line for line in node.stderr)
            undo_blocks_after(w3, before)
            assert any("The chain has replaced blocks" in line for line in node.stderr)
            assert any("Ready as" in line for line in node.stderr)
            (stake,) = run_json("wallet", "--home", home.path)["stakes"]
            assert stake["seated"]

            run_json("wallet", "unstake", "--home", home.path)
            before = w3.eth.block_number
            stranger = keys_of("stranger")
            take_from_faucet(w3, stranger.address, COIN)
            call = reader.contracts.register(stranger.identity(network.id))
            mined = Sender(w3, stranger.chain_secret).send(call.to, call.data)["blockNumber"]
            wait_until(lambda: run_json("status", "--home", home.path)["block"] >= mined)
            undo_blocks_after(w3, before)
            assert any("The chain has replaced blocks" in line for line in node.stderr)
            assert any("Ready as" in line for line in node.stderr)
        events = [decode_event(log).name for log in reader.logs(at.block, w3.eth.block_number)]
    assert events == ["Registered", "Joined", "Left"]
