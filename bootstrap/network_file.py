"""The network file: all that a node needs in order to join."""

from pathlib import Path
from typing import Annotated

import msgspec
import tomli_w
from eth_utils.address import to_checksum_address
from msgspec import Meta

from bootstrap.bounded_toml import parse_toml, read_bounded
from protocol.codec import Address, Count, Hash, Record, printable
from protocol.errors import UserError
from protocol.identity import network_id
from protocol.jsonform import from_json, to_json
from protocol.money import format_coins, parse_coins
from protocol.rules import Tariff

VERSIONS = (1, 2)  # A network's is that of its contracts.
# Well inside the 256 blocks for which a contract can read the hash that seeds a draw.
MAX_CONFIRMATIONS = 64
# TOML's integers stop at 64 bits, so the file holds these as decimal coins.
_AMOUNTS = {"price_wei": "price", "flat_fee_wei": "flat_fee"}


class Predecessor(Record, frozen=True):
    """The version 1 deployment, on the same chain, that a network was upgraded from."""

    market: Address
    deploy_block: Count
    deploy_block_hash: Hash


class NetworkFile(Record, frozen=True):
    """The contents of `network.toml`: a network's chain, contracts, first peers and prices."""

    OMITTED_FROM_JSON = ("predecessor",)

    version: int
    rpc: Annotated[str, Meta(max_length=2048)]
    chain_id: Count
    market: Address
    deploy_block: Count
    deploy_block_hash: Hash
    faucet: bool  # Whether the endpoint has an unlocked account that funds new nodes.
    bootstrap: Annotated[tuple[Annotated[str, Meta(max_length=512)], ...], Meta(max_length=32)]
    tariff: Tariff
    # Whose attestations a new node believes, beside the bootstrap peers'.
    trusted: Annotated[tuple[Address, ...], Meta(max_length=64)] = ()
    # How many blocks must follow one before a node acts on it.
    confirmations: Annotated[int, Meta(ge=0, le=MAX_CONFIRMATIONS)] = 0
    # Nodes follow it too, for its tasks, its reputation and what it still holds of theirs.
    predecessor: Predecessor | None = None

    @property
    def first_block(self) -> int:
        """The first that can hold one of the network's events."""
        return (self.predecessor or self).deploy_block

    def before_upgrade(self) -> "NetworkFile | None":
        """Return the network as it was on version 1, if it was upgraded from that."""
        if self.predecessor is None:
            return None
        fields = msgspec.structs.asdict(self.predecessor)
        return msgspec.structs.replace(self, version=1, predecessor=None, **fields)

    @property
    def id(self) -> bytes:
        return network_id(self.chain_id, self.market, self.deploy_block_hash)

    def to_toml(self) -> str:
        fields = to_json(self)
        for in_wei, in_coins in _AMOUNTS.items():
            fields["tariff"][in_coins] = format_coins(fields["tariff"].pop(in_wei))
        return tomli_w.dumps(fields)


def parse_network_file(data: bytes, source: str) -> NetworkFile:
    try:
        fields = parse_toml(data)
        if fields.get("version") not in VERSIONS:
            raise ValueError(f"its version is {fields.get('version')!r}, expected 1 or 2")
        tariff = fields.get("tariff")
        for in_wei, in_coins in _AMOUNTS.items():
            if not isinstance(tariff, dict) or not isinstance(tariff.get(in_coins), str):
                raise ValueError(f'tariff.{in_coins} should be an amount in quotes, such as "0.5"')
            if in_wei in tariff:
                raise ValueError(f"tariff.{in_wei} is not a setting; tariff.{in_coins} is")
            try:
                tariff[in_wei] = parse_coins(tariff.pop(in_coins))
            except UserError as error:
                raise ValueError(f"tariff.{in_coins}: {error}") from error
        network = from_json(fields, NetworkFile)
        if network.predecessor and network.version == 1:
            raise ValueError("a version 1 network has no predecessor")
    except ValueError as error:
        raise UserError(f"{source} is not a usable network file: {printable(error)}") from error
    trusted = tuple(map(to_checksum_address, network.trusted))
    network = msgspec.structs.replace(
        network, market=to_checksum_address(network.market), trusted=trusted
    )
    if (old := network.predecessor) is None:
        return network
    old = msgspec.structs.replace(old, market=to_checksum_address(old.market))
    return msgspec.structs.replace(network, predecessor=old)


def read_network_file(path: Path) -> NetworkFile:
    try:
        return parse_network_file(read_bounded(path), str(path))
    except OSError as error:
        raise UserError(f"Cannot read the network file {path}: {error.strerror}.") from error
