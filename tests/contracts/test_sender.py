"""Each transaction is mined exactly once, whatever becomes of its fee, its reply or its sender."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from eth_utils import keccak, to_checksum_address

from contracts import rpc
from contracts import sender as sending
from contracts.fees import MAX_QUOTE_MULTIPLE, bumped_fees
from contracts.rpc import ChainError, connect, take_from_faucet
from contracts.sender import Sender
from protocol.money import COIN
from tests.chains import anvil_chain, embedded_chain, wait_until

GWEI = 10**9


@pytest.fixture(scope="module", params=["embedded", pytest.param("anvil", marks=pytest.mark.full)])
def url(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    with anvil_chain() if request.param == "anvil" else embedded_chain(folder, "--faucet") as url:
        yield url


@pytest.fixture
def w3(url):
    return connect(url)


@pytest.fixture
def key(request, w3, monkeypatch):
    monkeypatch.setattr(sending, "BUMP_AFTER_BLOCKS", 1)
    monkeypatch.setattr(sending, "OVERDUE_CHECK_INTERVAL_S", 0.1)
    key = keccak(text=request.node.name)
    take_from_faucet(w3, Sender(w3, key).address, COIN)
    return key


@pytest.fixture
def payee(key):
    return to_checksum_address(keccak(key)[:20])


def stick(w3, patch):
    """The endpoint takes what it is sent and counts it as pending, but none of it is mined."""
    held, count = [], w3.eth.get_transaction_count
    patch.setattr(w3.eth, "send_raw_transaction", held.append)
    patch.setattr(
        w3.eth,
        "get_transaction_count",
        lambda address, block: count(address, block) + bool(held and block == "pending"),
    )
    return held


def give_up_on(sender, payee, patch, confirmations=0):
    with patch.context() as brief, pytest.raises(ChainError, match="did not mine"):
        brief.setattr(rpc, "RECEIPT_TIMEOUT_S", 0)
        sender.send(payee, value_wei=5, confirmations=confirmations)


def test_a_transaction_that_offers_too_little_is_replaced_by_one_that_offers_more(
    w3, key, payee, monkeypatch
):
    offers, send = [], w3.eth.send_raw_transaction

    def mine_only_the_third(raw):
        offers.append(raw)
        return send(raw) if len(offers) >= 3 else None

    monkeypatch.setattr(w3.eth, "send_raw_transaction", mine_only_the_third)
    quoted_tip = w3.eth.max_priority_fee
    receipt = Sender(w3, key).send(payee, value_wei=5)

    mined = w3.eth.get_transaction(receipt["transactionHash"])
    assert (mined["nonce"], w3.eth.get_balance(payee)) == (0, 5)
    assert mined["maxPriorityFeePerGas"] > 1.5 * quoted_tip


def test_an_earlier_version_may_be_the_one_that_is_mined(w3, url, key, payee, monkeypatch):
    held = stick(w3, monkeypatch)
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(Sender(w3, key).send, payee, value_wei=5)
        wait_until(lambda: len(set(held)) > 1)
        first = connect(url).eth.send_raw_transaction(held[0])
        assert sent.result()["transactionHash"] == first


def test_a_lost_reply_is_no_reason_to_pay_again(w3, key, payee, monkeypatch):
    send = w3.eth.send_raw_transaction

    def lose_the_reply(raw):
        send(raw)
        raise requests.ConnectionError

    monkeypatch.setattr(w3.eth, "send_raw_transaction", lose_the_reply)
    sender = Sender(w3, key)
    sender.send(payee, value_wei=5)
    assert (sender.transaction_count("pending"), w3.eth.get_balance(payee)) == (1, 5)


def test_repeating_a_call_that_is_still_pending_waits_for_it(w3, key, payee, monkeypatch):
    sender, send = Sender(w3, key), w3.eth.send_raw_transaction
    stick(w3, monkeypatch)
    give_up_on(sender, payee, monkeypatch)
    monkeypatch.setattr(w3.eth, "send_raw_transaction", send)
    sender.send(payee, value_wei=5)
    assert (sender.transaction_count("latest"), w3.eth.get_balance(payee)) == (1, 5)


def test_a_stuck_transaction_that_nobody_awaits_does_not_block_later_ones(
    w3, key, payee, monkeypatch
):
    sender, send = Sender(w3, key), w3.eth.send_raw_transaction
    stick(w3, monkeypatch)
    give_up_on(sender, payee, monkeypatch)
    monkeypatch.setattr(w3.eth, "send_raw_transaction", send)
    sender.send(payee, value_wei=7)
    assert w3.eth.get_balance(payee) == 12


def test_a_call_that_was_mined_meanwhile_can_be_made_again(w3, key, payee, monkeypatch):
    sender = Sender(w3, key)
    give_up_on(sender, payee, monkeypatch)
    wait_until(lambda: w3.eth.get_balance(payee))
    sender.send(payee, value_wei=5)
    assert w3.eth.get_balance(payee) == 10


def test_a_new_run_waits_for_what_the_last_one_sent(w3, key, payee, monkeypatch):
    give_up_on(Sender(w3, key), payee, monkeypatch)
    monkeypatch.setattr(sending, "BUMP_AFTER_BLOCKS", 1000)
    assert (Sender(w3, key).flush_pending(), w3.eth.get_balance(payee)) == (1, 5)


def test_a_new_run_cancels_what_the_last_one_left_stuck(w3, key, payee, monkeypatch):
    send = w3.eth.send_raw_transaction
    stick(w3, monkeypatch)
    give_up_on(Sender(w3, key), payee, monkeypatch)
    monkeypatch.setattr(w3.eth, "send_raw_transaction", send)
    restarted = Sender(w3, key)
    assert (
        restarted.flush_pending(),
        restarted.transaction_count("latest"),
        w3.eth.get_balance(payee),
    ) == (1, 1, 0)


def test_a_second_user_of_the_key_is_named(w3, url, key, payee, monkeypatch):
    held = stick(w3, monkeypatch)
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(Sender(w3, key).send, payee, value_wei=5)
        wait_until(lambda: held)
        Sender(connect(url), key).send(payee, value_wei=7)
        with pytest.raises(ChainError, match="same key"):
            sent.result()


def test_a_caller_can_wait_out_an_outage(w3, key, payee, monkeypatch):
    def unreachable(_):
        raise requests.ConnectionError

    def keep_waiting(error):
        told.append(str(error))
        outage.undo()
        return True

    told = []
    with monkeypatch.context() as outage:
        outage.setattr(rpc, "RECEIPT_OUTAGE_S", 0)
        outage.setattr(w3.eth, "get_transaction_receipt", unreachable)
        Sender(w3, key).send(payee, value_wei=5, keep_waiting=keep_waiting)
    assert "unreachable" in told[0]
    assert w3.eth.get_balance(payee) == 5


def test_repeating_a_call_that_is_mined_but_not_confirmed_waits_for_it(w3, key, payee, monkeypatch):
    sender = Sender(w3, key)
    give_up_on(sender, payee, monkeypatch, confirmations=10**6)
    wait_until(lambda: w3.eth.get_balance(payee))
    give_up_on(sender, payee, monkeypatch, confirmations=10**6)
    assert sender.transaction_count("pending") == 1


def test_a_nonce_that_the_chain_has_forgotten_is_filled(w3, key, payee, monkeypatch):
    sender = Sender(w3, key)
    with monkeypatch.context() as undone:
        undone.setattr(w3.eth, "send_raw_transaction", lambda _: None)
        undone.setattr(sending, "find_receipt", lambda *_: {"status": 1, "blockNumber": 1})
        sender.send(payee, value_wei=5)
    sender.send(payee, value_wei=7)
    assert (sender.transaction_count("latest"), w3.eth.get_balance(payee)) == (2, 7)


def test_confirmations_are_awaited(w3, key, payee):
    receipt = Sender(w3, key).send(payee, value_wei=5, confirmations=2)
    assert w3.eth.block_number >= receipt["blockNumber"] + 2


def test_a_retired_sender_sends_nothing(w3, key, payee):
    sender = Sender(w3, key)
    sender.stop()
    with pytest.raises(ChainError, match="not sent"):
        sender.send(payee, value_wei=5)
    assert sender.transaction_count("pending") == 0


@pytest.mark.parametrize(
    "quote", [{"gasPrice": GWEI}, {"maxFeePerGas": 3 * GWEI, "maxPriorityFeePerGas": 0}]
)
def test_each_raise_can_replace_the_last_until_the_ceiling(quote):
    offers = [quote]
    while (raised := bumped_fees(offers[-1], quote)) != offers[-1]:
        assert all(raised[name] > 1.1 * wei for name, wei in offers[-1].items())
        offers.append(raised)
    times = max(offers[-1].values()) / max(quote.values())
    assert 0.8 * MAX_QUOTE_MULTIPLE < times <= MAX_QUOTE_MULTIPLE


def test_a_raise_follows_a_price_that_has_jumped():
    assert bumped_fees({"gasPrice": GWEI}, {"gasPrice": 50 * GWEI}) == {"gasPrice": 50 * GWEI}
