"""Limits on inbound connections, by IP address, since a new peer key costs nothing."""

import ipaddress
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from node.net.rate_limits import Rate, RateLimiter
from protocol.errors import PeerError

MAX_INBOUND = 256  # Short of the limit on all connections, so the node can always dial out.
MAX_INBOUND_PER_ADDRESS = 64
HANDSHAKES_PER_ADDRESS = Rate(per_s=2, burst=128)
_IPV6_PREFIX_BITS = 64  # What one subscriber is given, at the least.


class ConnectionGater:
    """The check that decides which inbound sockets get a handshake."""

    def __init__(self) -> None:
        self._open: Counter[str | None] = Counter()
        self._handshakes: RateLimiter[str] = RateLimiter(HANDSHAKES_PER_ADDRESS)

    @contextmanager
    def admitted(self, ip: str) -> Iterator[None]:
        """Hold a slot from before the handshake until the socket closes. Raises `PeerError`."""
        source = source_of(ip)
        if self._open.total() >= MAX_INBOUND:
            raise PeerError(f"{MAX_INBOUND} inbound connections are open")
        if source is not None:
            if self._open[source] >= MAX_INBOUND_PER_ADDRESS:
                raise PeerError(f"{source} has {MAX_INBOUND_PER_ADDRESS} connections open")
            if not self._handshakes.try_acquire(source):
                raise PeerError(f"{source} connects too often")
        self._open[source] += 1
        try:
            yield
        finally:
            self._open -= Counter([source])


def source_of(ip: str) -> str | None:
    """Return the IPv4 address or IPv6 prefix that limits apply to.

    Loopback gives None, since a whole devnet shares that address.
    """
    address = ipaddress.ip_address(ip.partition("%")[0])
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    if address.is_loopback:
        return None
    if address.version == 4:
        return str(address)
    return str(ipaddress.ip_network((address, _IPV6_PREFIX_BITS), strict=False))
