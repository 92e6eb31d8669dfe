import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from eth_abi import encode
from eth_utils import keccak

from contracts import rpc
from contracts.rpc import (
    ChainError,
    InsufficientFundsError,
    RevertedError,
    chain_errors,
    connect,
    take_from_faucet,
)
from contracts.sender import Sender
from protocol.errors import UserError
from tests.bootstrap.chain.probe import bytecode, calldata
from tests.chains import anvil_chain, embedded_chain

COIN = 10**18
SOMEONE = "0x" + "12" * 20


@pytest.fixture(scope="module", params=["embedded", pytest.param("anvil", marks=pytest.mark.full)])
def w3(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    chain = anvil_chain() if request.param == "anvil" else embedded_chain(folder, "--faucet")
    with chain as url:
        yield connect(url)


@pytest.fixture(scope="module")
def sender(w3):
    sender = Sender(w3, keccak(b"sender"))
    take_from_faucet(w3, sender.address, 10 * COIN)
    return sender


@pytest.fixture(scope="module")
def probe(sender):
    return sender.send(None, bytecode())["contractAddress"]


def in_threads(function, count):
    with ThreadPoolExecutor(count) as pool:
        return [pool.submit(function, index) for index in range(count)]


def test_a_call_is_mined_with_its_value_and_logs(w3, sender, probe):
    receipt = sender.send(probe.lower(), calldata("note", 1, 2), value_wei=5)
    assert w3.eth.get_balance(probe) == 5
    assert w3.eth.get_logs({"fromBlock": 0, "address": probe}) == receipt["logs"] != []


def test_threads_share_one_sender(w3, sender):
    first = sender.next_nonce()
    for sent in in_threads(lambda _: sender.send(SOMEONE, value_wei=1), 20):
        assert w3.eth.get_transaction(sent.result()["transactionHash"])["gas"] == 21_000
    assert w3.eth.get_balance(SOMEONE) == 20
    assert sender.next_nonce() == first + 20


def test_threads_share_the_faucet(w3):
    address = "0x" + "34" * 20
    for taken in in_threads(lambda _: take_from_faucet(w3, address, COIN), 12):
        taken.result()
    assert w3.eth.get_balance(address) == 12 * COIN


@pytest.mark.parametrize(("name", "reason"), [("refuse", "not today"), ("refuse_silently", "")])
def test_a_call_that_would_revert_is_not_sent(sender, probe, name, reason):
    nonce = sender.next_nonce()
    with pytest.raises(RevertedError) as caught:
        sender.send(probe, calldata(name))
    assert caught.value.reason == reason
    assert sender.next_nonce() == nonce


def estimate_together(monkeypatch, w3, count):
    """Hold each sending thread until all have estimated, as if all acted within one block."""
    barrier, estimate_gas = threading.Barrier(count, timeout=60), w3.eth.estimate_gas

    def estimate_and_wait(*arguments):
        estimate = estimate_gas(*arguments)
        barrier.wait()
        return estimate

    monkeypatch.setattr(w3.eth, "estimate_gas", estimate_and_wait)


def test_a_call_that_reverts_once_mined_gives_its_reason(monkeypatch, w3, sender, probe):
    estimate_together(monkeypatch, w3, 2)
    claims = in_threads(lambda _: sender.send(probe, calldata("claim")), 2)
    assert [c.exception().reason for c in claims if c.exception()] == ["already claimed"]


def test_the_margin_pays_for_a_tally_that_the_estimate_missed(monkeypatch, w3, sender, probe):
    estimate_together(monkeypatch, w3, 3)
    votes = in_threads(lambda _: sender.send(probe, calldata("vote")), 3)
    assert max(vote.result()["gasUsed"] for vote in votes) > 400_000


@pytest.mark.parametrize("value_wei", [0, COIN])
def test_an_empty_account_cannot_send(w3, value_wei):
    with pytest.raises(InsufficientFundsError):
        Sender(w3, keccak(b"penniless")).send(SOMEONE, value_wei=value_wei)


def test_a_chain_without_a_base_fee_gets_a_legacy_transaction(monkeypatch, w3, sender, probe):
    monkeypatch.setattr(w3.eth, "get_block", lambda _: {"gasLimit": 30_000_000, "number": 1})
    assert sender.send(probe, calldata("height"))["type"] == 0


def test_the_nonce_of_a_lost_transaction_is_used_again(monkeypatch, w3, sender):
    nonce = sender.next_nonce()
    monkeypatch.setattr(w3.eth, "send_raw_transaction", lambda _: None)
    monkeypatch.setattr(rpc, "RECEIPT_TIMEOUT_S", 0.2)
    with pytest.raises(ChainError, match="did not mine"):
        sender.send(SOMEONE)
    assert sender.next_nonce() == nonce


@pytest.mark.parametrize(
    "url", ["", "localhost:8545", "ws://127.0.0.1", "file:///x", "http://", "http://127.0.0.1:x"]
)
def test_only_http_urls_are_accepted(url):
    with pytest.raises(UserError, match="http://"):
        connect(url)


def test_an_unreachable_endpoint_is_named_without_its_secrets():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        w3 = connect(f"http://me:secret@{address}/v3/secret")
        with pytest.raises(ChainError, match=f"http://{address}") as caught, chain_errors(w3):
            w3.eth.get_block_number()
    assert "secret" not in str(caught.value)


@contextmanager
def scripted_endpoint(answer, status=200):
    """Yield a client, and the list of the methods that reach its endpoint."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append(request["method"])
            reply = answer(url) if callable(answer) else answer
            if isinstance(reply, dict):
                reply = json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}).encode()
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(reply)

        def do_GET(self):
            seen.append("GET")
            self.send_error(404)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield connect(url), seen
        finally:
            server.shutdown()


@pytest.mark.parametrize("status", [302, 307, 429, 503])
def test_a_failed_request_is_neither_resent_nor_redirected(status):
    with (
        scripted_endpoint(b"", status) as (w3, seen),
        pytest.raises(ChainError, match=str(status)),
        chain_errors(w3),
    ):
        w3.eth.send_raw_transaction(b"\x01")
    assert seen == ["eth_sendRawTransaction"]


@pytest.mark.parametrize(
    "reply",
    [b"<html>", b"[]", b"{}", b"[" * 200_000, b" " * 300_000 + b'{"id":0,"result":"0x1"}'],
    ids=["html", "list", "empty", "deep", "large"],
)
def test_a_malformed_reply_is_a_chain_error(monkeypatch, reply):
    monkeypatch.setattr(rpc, "MAX_RESPONSE_BYTES", 250_000)
    with scripted_endpoint(reply) as (w3, _), pytest.raises(ChainError), chain_errors(w3):
        w3.eth.get_block_number()


def test_the_chain_id_is_fetched_once_and_only_when_needed():
    with scripted_endpoint({"result": "0x07"}) as (w3, seen):
        w3.eth.call({"to": SOMEONE})
        assert w3.eth.chain_id == w3.eth.chain_id == 7
    assert seen == ["eth_call", "eth_chainId"]


def test_long_extra_data_is_accepted():
    with scripted_endpoint({"result": {"number": "0x5", "extraData": "0x" + "ab" * 97}}) as (w3, _):
        assert w3.eth.get_block("latest")["number"] == 5


def test_a_contract_cannot_make_the_client_fetch_a_url():
    def offchain_lookup(url):
        types = ["address", "string[]", "bytes", "bytes4", "bytes"]
        data = encode(types, [SOMEONE, [url + "/{sender}/{data}"], b"", b"abcd", b""])
        return {"error": {"code": 3, "message": "reverted", "data": "0x556f1830" + data.hex()}}

    with (
        scripted_endpoint(offchain_lookup) as (w3, seen),
        pytest.raises(RevertedError),
        chain_errors(w3),
    ):
        w3.eth.call({"to": SOMEONE})
    assert seen == ["eth_call"]


@pytest.mark.parametrize("answer", [{"result": []}, {"error": {"code": -32601, "message": "no"}}])
def test_an_endpoint_without_accounts_has_no_faucet(answer):
    with scripted_endpoint(answer) as (w3, _), pytest.raises(ChainError, match="no faucet"):
        take_from_faucet(w3, SOMEONE, 1)
