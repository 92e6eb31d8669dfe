"""Talking to an EVM chain over JSON-RPC. Everything here blocks: async callers use threads."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

import requests
from eth_abi.exceptions import DecodingError
from hexbytes import HexBytes
from requests.adapters import HTTPAdapter
from web3 import Web3
from web3.exceptions import (
    BadResponseFormat,
    ContractLogicError,
    TransactionIndexingInProgress,
    TransactionNotFound,
    Web3Exception,
    Web3RPCError,
)
from web3.middleware import AttributeDictMiddleware, ExtraDataToPOAMiddleware
from web3.providers import JSONBaseProvider
from web3.types import RPCEndpoint, RPCResponse, TxReceipt, Wei

from protocol.bounded_json import parse_json
from protocol.errors import LocalError, PeertuneError, UserError

CONNECT_TIMEOUT_S = 5.0
READ_TIMEOUT_S = 30.0
MAX_RESPONSE_BYTES = 64 * 2**20
RECEIPT_POLL_S = 0.15
MAX_RECEIPT_POLL_S = 2.0
RECEIPT_TIMEOUT_S = 180.0
RECEIPT_OUTAGE_S = 10.0

T = TypeVar("T")

# anvil gives one nonce to two requests that arrive together.
_FAUCET_LOCK = threading.Lock()
_LOOPBACK_HOSTS = {"127.0.0.1", "::1", "localhost"}


class ChainError(LocalError):
    """The chain's endpoint is unreachable, or failed to do what it was asked."""


class RpcRefusedError(ChainError):
    """The endpoint understood a request, and turned it down."""


class UnusableReplyError(ChainError):
    """The endpoint answered, but not with a reply that says what became of the request."""


class SlowReplyError(ChainError):
    """The endpoint took a request, and did not answer it in time."""


class RevertCode(StrEnum):
    """The reverts that a caller acts on. Each value is the contract's own text."""

    ALREADY_POSTED = "already posted"
    TOO_FEW_VERIFIERS = "too few verifiers"
    FEE_TOO_LOW = "fee too low"
    FEE_TOO_HIGH = "fee too high"


class RevertedError(PeertuneError):
    """A contract refused a call. `reason` is the contract's own text, or empty if it gave none."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason
        self.code = next((code for code in RevertCode if code == reason), None)

    def __str__(self) -> str:
        return f"The contract refused the call: {self.reason or 'it gave no reason'}."


class InsufficientFundsError(UserError):
    """An account cannot pay for a transaction's value and gas."""


class _Provider(JSONBaseProvider):
    """A web3 provider that never resends, never follows a redirect, and bounds the reply."""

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
    """Say whether the URL names a port of this machine, and nothing else."""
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
    """Return the URL to show: hosted endpoints carry a secret in the user, path or query."""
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
        raise RpcRefusedError(
            f"The chain at {_endpoint(w3)} refused a request: {message}"
        ) from error
    except requests.RequestException as error:
        what = "did not answer in time" if isinstance(error, requests.Timeout) else "is unreachable"
        kind = SlowReplyError if isinstance(error, requests.ReadTimeout) else ChainError
        raise kind(
            f"The chain at {_endpoint(w3)} {what}. Check the URL, and that the chain is running."
        ) from error
    except (Web3Exception, DecodingError) as error:
        raise UnusableReplyError(f"The chain at {_endpoint(w3)} failed: {error}") from error


def take_from_faucet(w3: Web3, address: str, amount_wei: int) -> None:
    """Pay `address` from the endpoint's richest unlocked account, and wait until that is mined."""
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
        richest = max(accounts[:32], key=w3.eth.get_balance)
        transaction_hash = w3.eth.send_transaction(
            {"from": richest, "to": Web3.to_checksum_address(address), "value": Wei(amount_wei)}
        )
    receipt = poll(w3, lambda: find_receipt(w3, transaction_hash), "the faucet's payment")
    if receipt["status"] != 1:
        raise RevertedError(f"{address} does not accept payments")


def find_receipt(w3: Web3, transaction_hash: HexBytes) -> TxReceipt | None:
    try:
        return w3.eth.get_transaction_receipt(transaction_hash)
    except (TransactionNotFound, TransactionIndexingInProgress):
        return None


def poll(w3: Web3, mined: Callable[[], T | None], what: str) -> T:
    """Ask until `what` is mined, riding out a short outage of the endpoint."""
    started = answered = time.monotonic()
    while (waited_s := time.monotonic() - started) < RECEIPT_TIMEOUT_S:
        time.sleep(min(max(RECEIPT_POLL_S, waited_s / 10), MAX_RECEIPT_POLL_S))
        try:
            with chain_errors(w3):
                if (found := mined()) is not None:
                    return found
            answered = time.monotonic()
        except ChainError:
            if time.monotonic() - answered > RECEIPT_OUTAGE_S:
                raise
    raise ChainError(
        f"The chain at {_endpoint(w3)} did not mine {what} within {RECEIPT_TIMEOUT_S:.0f} s. "
        "That may still happen."
    )
