"""Multiaddrs and libp2p's peer IDs, parsed at the edge."""

import ipaddress
import re
from contextlib import suppress

from libp2p.abc import IPeerStore
from libp2p.peer.id import ID
from libp2p.peer.peerstore import PeerStoreError
from libp2p.utils.address_validation import get_available_interfaces
from multiaddr import Multiaddr

from node.net.peer_id import ED25519_PREFIX, peer_key_of
from protocol.errors import UserError, excerpt

_IP_PROTOCOLS = ("ip4", "ip6")
_HOST_PROTOCOLS = (*_IP_PROTOCOLS, "dns", "dns4", "dns6")
# /p2p/ID/p2p-circuit in binary, since this is read for every peer that a lookup hears of.
_CIRCUIT = re.compile(b"\xa5\x03\x26" + re.escape(ED25519_PREFIX) + b"(.{32})\xa2\x02", re.DOTALL)


def id_of(peer_key: bytes) -> ID:
    return ID(ED25519_PREFIX + peer_key)


def key_of(peer: ID) -> bytes | None:
    """Return a peer's Ed25519 key, or None if it has another kind and so can only route."""
    name = peer.to_bytes()
    return name.removeprefix(ED25519_PREFIX) if name.startswith(ED25519_PREFIX) else None


def parse_listen_address(text: str) -> tuple[str, int]:
    """Return the IP address and port to bind."""
    if not _is_tcp(text, _IP_PROTOCOLS):
        raise UserError(
            f"Cannot listen on {excerpt(text)!r}. Give an address such as /ip4/0.0.0.0/tcp/4001."
        )
    _, _, ip, _, port = str(Multiaddr(text)).split("/")
    return ip, int(port)


def parse_peer_address(text: str) -> tuple[bytes, Multiaddr]:
    """Return the peer's key, and the address at which it listens."""
    location, separator, _ = text.rpartition("/p2p/")
    if not separator or not _is_tcp(location, _HOST_PROTOCOLS):
        raise UserError(
            f"{excerpt(text)!r} is not a peer's address. "
            "Give one such as /ip4/192.0.2.7/tcp/4001/p2p/12D3Koo…."
        )
    return peer_key_of(text), Multiaddr(location)


def dialable_addresses(ip: str, port: int) -> list[Multiaddr]:
    """Return where others reach a socket bound here. A wildcard stands for each interface."""
    bound = ipaddress.ip_address(ip)
    family = f"/ip{bound.version}/"
    if not bound.is_unspecified:
        return [Multiaddr(f"{family}{ip}/tcp/{port}")]
    found = [address for address in get_available_interfaces(port) if family in str(address)]
    loopback = "127.0.0.1" if bound.version == 4 else "::1"
    return found or [Multiaddr(f"{family}{loopback}/tcp/{port}")]


def best_addresses(peer: ID, addresses: list[Multiaddr]) -> list[str]:
    """Pick up to two of a peer's TCP addresses: public first, then private, then loopback."""
    locations = set()
    for address in addresses:
        with suppress(ValueError, LookupError):  # The DHT stores whatever bytes it is given.
            locations.add(str(address).partition("/p2p/")[0])
    usable = sorted(
        location for location in locations if key_of(peer) and _is_tcp(location, _IP_PROTOCOLS)
    )
    ips = {location: ipaddress.ip_address(location.split("/")[2]) for location in usable}
    usable.sort(key=lambda location: (not ips[location].is_global, ips[location].is_loopback))
    return [f"{location}/p2p/{peer}" for location in usable[:2]]


def subnet_of(ip: str) -> str:
    """Return the address's /24 or /48, since whoever has one often has its neighbours."""
    address = ipaddress.ip_address(ip.partition("%")[0])
    return str(ipaddress.ip_network((address, 24 if address.version == 4 else 48), strict=False))


def circuit_address(relay: ID) -> Multiaddr:
    """Return the address of a relay's circuits. Where the relay listens comes from the DHT."""
    return Multiaddr(f"/p2p/{relay}/p2p-circuit")


def signed_addresses(store: IPeerStore, peer: ID) -> list[Multiaddr]:
    """Return the addresses in the peer's own signed record. Anyone can add to the rest."""
    try:
        envelope = store.get_peer_record(peer)
    except PeerStoreError:
        return []
    return envelope.record().addrs if envelope else []


def relays_of(store: IPeerStore, peer: ID) -> list[ID]:
    found = (_CIRCUIT.search(address.to_bytes()) for address in signed_addresses(store, peer))
    return [id_of(match[1]) for match in found if match]


def _is_tcp(text: str, host_protocols: tuple[str, ...]) -> bool:
    try:
        names = [protocol.name for protocol in Multiaddr(text).protocols()]
    except (ValueError, LookupError):
        return False
    return len(names) == 2 and names[0] in host_protocols and names[1] == "tcp"
