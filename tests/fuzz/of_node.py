"""Targets in what a node reads: its own files, addresses, streams and requests to its API."""

import json
import tomllib
from contextlib import suppress
from datetime import date
from types import SimpleNamespace

import numpy as np
import tomli_w
import trio
from libp2p.relay.circuit_v2.pb.circuit_pb2 import HopMessage
from libp2p.utils.varint import encode_varint_prefixed
from multiaddr import Multiaddr
from safetensors.numpy import save

from bootstrap.network_file import parse_network_file
from node.api.errors import ApiError
from node.api.openai.params import JobParams, job_request, read_params
from node.models.dimensions import read_dimensions
from node.models.errors import UnusableModelError
from node.net import circuit
from node.net.addresses import best_addresses, id_of, parse_listen_address, parse_peer_address
from node.net.peer_id import peer_id, peer_key_of
from node.net.wire import BlobOffer, Channel, RequestHeader, ResponseHeader
from node.peer.lookup import parse_address
from node.results.replay_files import ReplayFile, parse_replay_file
from node.store.seed import read_seed_file, seed_text
from node.store.step_roots import parse_step_roots
from node.worker.memory_estimate import PROCESS_BYTES, min_worker_bytes
from protocol.bounded_json import parse_json
from protocol.codec import encode
from protocol.errors import PeerError, UserError
from protocol.grid import log_root
from protocol.jsonform import to_json
from protocol.ledger import Commitment
from protocol.receipt import ReceiptError
from tests.bootstrap.test_network_file import TEXT as NETWORK_TEXT
from tests.fuzz.cases import Case, Target
from tests.fuzz.damage import damage_bytes, damage_json, damage_msgpack, damage_text, damage_value
from tests.fuzz.records import make_record
from tests.node.store.test_seed import LOCKED_BY_VERSION_1
from tests.protocol.samples import keys_of

_IP_HOSTS = ("/ip4/192.0.2.7", "/ip6/2001:db8::1")
_OTHER_PARTS = ("", "..", "unix", "p2p", "ipfs", "ip6zone", "dnsaddr", "onion3", "certhash", "udp")


def network_file(chance, folder):
    def damage(chance, data):
        if chance.random() < 0.7:
            with suppress(TypeError, AttributeError, UnicodeError):  # TOML cannot hold it.
                return tomli_w.dumps(damage_value(chance, tomllib.loads(NETWORK_TEXT))).encode()
        return damage_bytes(chance, data)

    def read(data):
        return parse_network_file(data, "network.toml")

    def holds(data, network):
        return read(network.to_toml().encode()) == network

    data = NETWORK_TEXT.encode(chance.choice(("utf-8", "utf-8-sig", "utf-16")))
    yield Case(data, damage, read, UserError, holds)


def seed_file(chance, folder):
    def read(data):
        (folder / "seed").write_bytes(data)
        return read_seed_file(folder / "seed")

    def holds(data, file):
        return read(file.to_bytes()) == file and len(file.address) == 42

    if chance.random() < 0.7:
        yield Case(LOCKED_BY_VERSION_1.encode(), damage_json, read, UserError, holds)
    else:
        yield Case(seed_text(chance.randbytes(32)), damage_bytes, read, UserError, holds)


class _Stream:
    """Gives its bytes a few at a time, and then ends."""

    muxed_conn = SimpleNamespace(peer_id="someone")

    def __init__(self, data, piece_bytes):
        self._data, self._piece_bytes = data, piece_bytes

    async def read(self, max_bytes):
        size = min(max_bytes, self._piece_bytes)
        piece, self._data = self._data[:size], self._data[size:]
        return piece


def wire_frames(chance, folder):
    answer = ResponseHeader(blob=make_record(chance, BlobOffer))
    bodies = [encode(make_record(chance, RequestHeader)), chance.randbytes(20), encode(answer)]
    piece_bytes = chance.choice((1, 7, 4096))

    def framed(bodies):
        return b"".join(len(body).to_bytes(4) + body for body in bodies)

    def damage(chance, data):
        refusal = encode(
            ResponseHeader(refusal=damage_text(chance, "no").encode(errors="replace").decode())
        )
        return chance.choice(
            (
                damage_bytes(chance, data),
                framed([damage_msgpack(chance, bodies[0]), *bodies[1:]]),
                framed([*bodies[:2], damage_msgpack(chance, bodies[2])]),
                framed([*bodies[:2], refusal]),
            )
        )

    async def receive(data):
        channel = Channel(_Stream(data, piece_bytes))
        opening, body = await channel.receive_header(RequestHeader), await channel.receive_frame()
        return [encode(opening), body, encode(await channel.receive_response_header())]

    def holds(data, value):
        return data.startswith(framed(value))

    yield Case(framed(bodies), damage, lambda data: trio.run(receive, data), PeerError, holds)


def relay_message(chance, folder):
    message = HopMessage(
        type=HopMessage.CONNECT, peer={"id": chance.randbytes(38), "addrs": [b"a"]}
    )

    def read(data):
        return trio.run(circuit.receive, _Stream(data, chance.choice((1, 4096))), HopMessage)

    def holds(data, value):
        return value.ByteSize() <= circuit.MAX_MESSAGE_BYTES

    data = encode_varint_prefixed(message.SerializeToString())
    yield Case(data, damage_bytes, read, PeerError, holds)


def model_anatomy(chance, folder):
    """A stranger's model is measured in the node's own process, before any worker loads it."""
    config = {"num_hidden_layers": 2, "n_embd": 8, "text_config": {"vocab_size": 9, "n_inner": 4}}
    files = {
        "config.json": json.dumps(config).encode(),
        "model.safetensors": save({"w": np.ones((2, 2))}),
    }
    name = chance.choice(list(files))

    def read(data):
        for each, content in (files | {name: data}).items():
            (folder / each).write_bytes(content)
        return read_dimensions(folder)

    def holds(data, dimensions):
        return min_worker_bytes(dimensions, 1, 2, 4, checking=True) > PROCESS_BYTES

    damage = damage_json if name == "config.json" else damage_bytes
    yield Case(files[name], damage, read, UnusableModelError, holds)


def replay_file(chance, folder):
    def holds(data, value):
        return parse_replay_file(value.to_bytes()) == value and date.fromordinal(value.rows.day)

    data = make_record(chance, ReplayFile).to_bytes()
    yield Case(data, damage_json, parse_replay_file, ReceiptError, holds)


def step_roots(chance, folder):
    roots = [chance.randbytes(32) for _ in range(chance.randrange(1, 6))]
    commitment = Commitment(log_root(roots), bytes(32), len(roots))

    def read(data):
        return parse_step_roots(data, commitment)

    yield Case(b"".join(roots), damage_bytes, read, PeerError, lambda _, found: found == roots)


def _damage_multiaddr(chance, text):
    if chance.random() < 0.3:
        return damage_text(chance, text)
    parts = text.split("/")
    at = chance.randrange(len(parts))
    parts[at] = chance.choice((damage_text(chance, parts[at]), chance.choice(_OTHER_PARTS)))
    return "/".join(parts)


def listen_address(chance, folder):
    def holds(text, value):
        ip, port = value
        return parse_listen_address(f"/ip{6 if ':' in ip else 4}/{ip}/tcp/{port}") == value

    text = f"{chance.choice(_IP_HOSTS)}/tcp/{chance.randrange(2**16)}"
    yield Case(text, _damage_multiaddr, parse_listen_address, UserError, holds)


def peer_address(chance, folder):
    def holds(text, value):
        key, location = value
        return parse_peer_address(f"{location}/p2p/{peer_id(key)}") == value

    host = chance.choice((*_IP_HOSTS, "/dns4/peer.example"))
    text = f"{host}/tcp/4001/p2p/{peer_id(chance.randbytes(32))}"
    yield Case(text, _damage_multiaddr, parse_peer_address, UserError, holds)


def claimed_address(chance, folder):
    """The DHT hands over whatever bytes a peer gave it."""
    key = chance.randbytes(32)

    def read(data):
        if not (kept := best_addresses(id_of(key), [Multiaddr(data)])):
            raise PeerError("not kept")
        return kept[0]

    suffix = chance.choice(("", f"/p2p/{peer_id(key)}"))
    data = Multiaddr(f"{chance.choice(_IP_HOSTS)}/tcp/4001{suffix}").to_bytes()
    yield Case(data, damage_bytes, read, PeerError, lambda _, x: parse_peer_address(x)[0] == key)


def peer_name(chance, folder):
    def holds(text, key):
        return text.endswith(peer_id(key))

    yield Case(peer_id(chance.randbytes(32)), damage_text, peer_key_of, UserError, holds)


def account_address(chance, folder):
    def holds(text, address):
        return address.lower() == text.lower()

    yield Case(keys_of("someone").address, damage_text, parse_address, UserError, holds)


def bounded_json(chance, folder):
    def depth(value):
        if not isinstance(value, dict | list):
            return 0
        return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)

    def holds(data, value):
        return depth(value) <= 16 and json.dumps(value) == json.dumps(json.loads(data))

    value = {'"]\\': ["[" * 20, '\\"{', 1.5], "more": to_json(make_record(chance, JobParams))}
    yield Case(json.dumps(value).encode(), damage_json, parse_json, ValueError, holds)


def openai_job(chance, folder):
    body = {
        "model": "someone/tiny",
        "training_file": "file-1",
        "seed": 1,
        "metadata": {"team": "a"},
        "method": {"type": "supervised", "supervised": {"hyperparameters": {"n_epochs": 2}}},
        "hyperparameters": {"batch_size": "auto", "learning_rate_multiplier": 0.5},
        "peertune": {"rank": 4, "alpha": 8.0, "budget_wei": 10**20, "target_modules": ["q"]},
    }

    def read(data):
        return job_request(read_params(data), folder / "train.jsonl", None)

    yield Case(json.dumps(body).encode(), damage_json, read, ApiError)


TARGETS = [
    Target("network-file", network_file, 10),
    Target("seed-file", seed_file, 10),
    Target("wire-frames", wire_frames, 6),
    Target("relay-message", relay_message, 6),
    Target("model-anatomy", model_anatomy, 10),
    Target("replay-file", replay_file, 10),
    Target("step-roots", step_roots, 5),
    Target("listen-address", listen_address, 10),
    Target("peer-address", peer_address, 10),
    Target("claimed-address", claimed_address, 10),
    Target("peer-id", peer_name, 5),
    Target("account-address", account_address, 5),
    Target("bounded-json", bounded_json, 20),
    Target("openai-job", openai_job, 20),
]
