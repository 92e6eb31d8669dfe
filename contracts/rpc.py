"""Talking to an EVM chain over JSON-RPC. Everything here blocks: async callers use threads."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast
from urllib.parse import urlsplit

import requests
from eth_abi.exceptions import DecodingError
from eth_account import Account
from hexbytes import HexBytes
from requests.adapters import HTTPAdapter
from web3 import Web3
from web3.exceptions import (
    BadResponseFormat,
    ContractLogicError,
    MethodUnavailable,
    TransactionIndexingInProgress,
    TransactionNotFound,
    Web3Exception,
    Web3RPCError,
)
from web3.middleware import AttributeDictMiddleware, ExtraDataToPOAMiddleware
from web3.providers import JSONBaseProvider
from web3.types import BlockData, RPCEndpoint, RPCResponse, TxParams, TxReceipt, Wei

from contracts.bounded_json import parse_json
from protocol.errors import LocalError, PeertuneError, UserError

CONNECT_TIMEOUT_S = 5.0
READ_TIMEOUT_S = 30.0
MAX_RESPONSE_BYTES = 64 * 2**20
RECEIPT_POLL_S = 0.15
RECEIPT_TIMEOUT_S = 180.0
RECEIPT_OUTAGE_S = 10.0

TRANSFER_GAS = 21_000
# State can change between estimate and inclusion: the vote that turns out to be a group's last
# also pays for the tally. Unused gas is refunded.
GAS_MARGIN = 600_000

# anvil gives one nonce to two requests that arrive together.
_FAUCET_LOCK = threading.Lock()
_LOOPBACK_HOSTS = {"127.0.0.1", "::1", "localhost"}
# Asked for directly: web3 answers a missing method with a warning and a guess of 1 gwei or more.
_SUGGEST_TIP = RPCEndpoint("eth_maxPriorityFeePerGas")


class ChainError(LocalError):
    """The chain's endpoint is unreachable, or failed to do what it was asked."""


class RevertedError(PeertuneError):
    """A contract refused a call. `reason` is the contract's own text, or empty if it gave none."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"The contract refused the call: {self.reason or 'it gave no reason'}."


class InsufficientFundsError(UserError):
    """An account cannot pay for a transaction's value and gas."""


class _Provider(JSONBaseProvider):
    """One POST for each request: never resent, never redirected, and with a bounded reply."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self.endpoint_uri = url
        self.global_ccip_read_enabled = False
        self._chain_id_reply: RPCResponse | None = None
        self._session = requests.Session()
        self._session.mount(f"{urlsplit(url).scheme}://", HTTPAdapter(pool_maxsize=32))
        self._session.headers["Content-Type"] = "application/json"
        # A proxy named in the environment cannot reach this machine's loopback.
        self._session.trust_env = urlsplit(url).hostname not in _LOOPBACK_HOSTS

    def make_request(self, method: RPCEndpoint, params: Any) -> RPCResponse:
        if method == "eth_chainId" and self._chain_id_reply is not None:
            return self._chain_id_reply.copy()
        body = self._post(self.encode_rpc_request(method, params))
        try:
            parsed = parse_json(body)
        except ValueError as error:
            raise BadResponseFormat(f"its reply is not usable JSON ({error})") from error
        if not isinstance(parsed, dict):
            raise BadResponseFormat("its reply is not a JSON-RPC response")
        reply = cast(RPCResponse, parsed)
        if method == "eth_chainId" and "result" in reply:
            self._chain_id_reply = reply.copy()
        return reply

    def _post(self, request: bytes) -> bytes:
        with self._session.post(
            self.endpoint_uri,
            data=request,
            timeout=(CONNECT_TIMEOUT_S, READ_TIMEOUT_S),
            allow_redirects=False,
            stream=True,
        ) as response:
            if response.status_code != 200:
                raise BadResponseFormat(f"it answered with HTTP status {response.status_code}")
            body = bytearray()
            for chunk in response.iter_content(2**16):
                body += chunk
                if len(body) > MAX_RESPONSE_BYTES:
                    raise BadResponseFormat(f"its reply is over {MAX_RESPONSE_BYTES} bytes")
            return bytes(body)


def is_loopback(url: str) -> bool:
    """Whether the URL names a port of this machine, and nothing else."""
    return re.fullmatch(r"http://(127\.0\.0\.1|\[::1\]|localhost):[0-9]{1,5}/?", url) is not None


def connect(url: str) -> Web3:
    """Make a client that threads can share and that only ever contacts `url`. Does no I/O."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise UserError(f"{url!r} is not a chain endpoint. Give an http:// or https:// URL.")
    # The default middleware resolves ENS names and asks for the chain id before every call.
    middleware = [(AttributeDictMiddleware, "attrdict"), (ExtraDataToPOAMiddleware, "poa")]
    w3 = Web3(_Provider(url), middleware=middleware)
    w3.ens = None
    return w3


def _endpoint(w3: Web3) -> str:
    """The URL as it may be shown: hosted endpoints carry a secret in the user, path or query."""
    parts = urlsplit(str(getattr(w3.provider, "endpoint_uri", "")))
    hidden = "/..." if parts.path.strip("/") or parts.query else ""
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{hidden}"


@contextmanager
def chain_errors(w3: Web3) -> Iterator[None]:
    """Turn the failures of web3 and requests into this module's errors."""
    try:
        yield
    except ContractLogicError as error:
        message = str(error.message or "")
        raise RevertedError(message.removeprefix("execution reverted").lstrip(": ")) from error
    except Web3RPCError as error:
        details = (error.rpc_response or {}).get("error")
        message = str(details.get("message")) if isinstance(details, dict) else error.message
        if "insufficient funds" in message.lower() or "OutOfFunds" in message:
            raise InsufficientFundsError(
                f"The account cannot pay for this transaction ({message}). Fund it and try again."
            ) from error
        raise ChainError(f"The chain at {_endpoint(w3)} refused a request: {message}") from error
    except requests.RequestException as error:
        what = "did not answer in time" if isinstance(error, requests.Timeout) else "is unreachable"
        raise ChainError(
            f"The chain at {_endpoint(w3)} {what}. Check the URL, and that the chain is running."
        ) from error
    except (Web3Exception, DecodingError) as error:
        raise ChainError(f"The chain at {_endpoint(w3)} failed: {error}") from error


class Sender:
    """The one sender of a key. Several threads may have transactions in flight through it."""

    def __init__(self, w3: Web3, private_key: bytes) -> None:
        self._w3 = w3
        self._account = Account.from_key(private_key)
        self.address = Web3.to_checksum_address(self._account.address)
        self._lock = threading.Lock()
        # An endpoint's pending count can lag behind what it has just accepted.
        self._nonce_floor = 0

    def next_nonce(self) -> int:
        """The nonce that the next transaction gets, unless another thread sends first."""
        with chain_errors(self._w3):
            pending = self._w3.eth.get_transaction_count(self.address, "pending")
        return max(pending, self._nonce_floor)

    def send(self, to: str | None, data: bytes = b"", value_wei: int = 0) -> TxReceipt:
        """Send a transaction, or deploy `data` if `to` is None, and wait until it is mined.

        A call that would revert raises RevertedError without being sent. After a ChainError the
        transaction may still be mined: look at the chain before repeating it.
        """
        call: TxParams = {"from": self.address, "data": HexBytes(data), "value": Wei(value_wei)}
        if to is not None:
            call["to"] = Web3.to_checksum_address(to)
        with chain_errors(self._w3):
            head = self._w3.eth.get_block("latest")
            gas = self._gas_limit(call, head)
            transaction_hash = self._submit({**call, **self._fees(head), "gas": gas})
        try:
            receipt = _wait_for_receipt(self._w3, transaction_hash)
        except ChainError:
            # If the transaction was dropped, its nonce must be used again or all later ones stall.
            with self._lock:
                self._nonce_floor = 0
            raise
        if receipt["status"] != 1:
            raise RevertedError(self._revert_reason(call, gas, receipt))
        return receipt

    def _gas_limit(self, call: TxParams, head: BlockData) -> int:
        estimate = self._w3.eth.estimate_gas(call, "pending")
        if estimate == TRANSFER_GAS:
            return estimate
        return min(estimate * 5 // 4 + GAS_MARGIN, head["gasLimit"])

    def _fees(self, head: BlockData) -> dict[str, int]:
        base_fee = head.get("baseFeePerGas")
        if base_fee is None:
            return {"gasPrice": self._w3.eth.gas_price * 5 // 4}
        try:
            tip = int(self._w3.manager.request_blocking(_SUGGEST_TIP, []), 16)
        except MethodUnavailable:
            tip = max(self._w3.eth.gas_price - base_fee, 0)
        # The base fee rises by at most 12.5% a block, so doubling it outlasts five full blocks.
        return {"maxFeePerGas": 2 * base_fee + tip, "maxPriorityFeePerGas": tip}

    def _submit(self, transaction: dict[str, Any]) -> HexBytes:
        with self._lock:
            nonce = self.next_nonce()
            complete = {**transaction, "nonce": nonce, "chainId": self._w3.eth.chain_id}
            signed = self._account.sign_transaction(complete)
            self._w3.eth.send_raw_transaction(signed.raw_transaction)
            self._nonce_floor = nonce + 1
        return HexBytes(signed.hash)

    def _revert_reason(self, call: TxParams, gas: int, receipt: TxReceipt) -> str:
        """Receipts carry no reason, so replay the call on the state that its block left."""
        try:
            with chain_errors(self._w3):
                self._w3.eth.call({**call, "gas": gas}, receipt["blockNumber"])
        except RevertedError as error:
            return error.reason
        except (ChainError, InsufficientFundsError):
            pass
        return "out of gas" if receipt["gasUsed"] == gas else ""


def take_from_faucet(w3: Web3, address: str, amount_wei: int) -> None:
    """Pay `address` from the endpoint's first unlocked account, and wait until that is mined."""
    with _FAUCET_LOCK, chain_errors(w3):
        try:
            accounts = list(w3.eth.accounts)
        except Web3RPCError:
            accounts = []
        if not accounts:
            raise ChainError(
                f"The chain at {_endpoint(w3)} has no faucet (no unlocked account). "
                f"Send funds to {address} from a wallet instead."
            )
        transaction_hash = w3.eth.send_transaction(
            {"from": accounts[0], "to": Web3.to_checksum_address(address), "value": Wei(amount_wei)}
        )
    if _wait_for_receipt(w3, transaction_hash)["status"] != 1:
        raise RevertedError(f"{address} does not accept payments")


def _wait_for_receipt(w3: Web3, transaction_hash: HexBytes) -> TxReceipt:
    """Poll until the transaction is mined, riding out a short outage of the endpoint."""
    started = answered = time.monotonic()
    while time.monotonic() - started < RECEIPT_TIMEOUT_S:
        time.sleep(RECEIPT_POLL_S)
        try:
            with chain_errors(w3):
                try:
                    return w3.eth.get_transaction_receipt(transaction_hash)
                except (TransactionNotFound, TransactionIndexingInProgress):
                    answered = time.monotonic()
        except ChainError:
            if time.monotonic() - answered > RECEIPT_OUTAGE_S:
                raise
    raise ChainError(
        f"The chain at {_endpoint(w3)} did not mine transaction {transaction_hash.to_0x_hex()} "
        f"within {RECEIPT_TIMEOUT_S:.0f} s. It may still be mined later."
    )
