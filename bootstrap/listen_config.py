"""Where a network's chain and first nodes listen."""

import ipaddress
from dataclasses import dataclass

from bootstrap.ports import bind_error, free_port
from protocol.errors import UserError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 4000


@dataclass(frozen=True)
class ListenConfig:
    """The IP address of a devnet, and the first of its ports."""

    host: str = LOOPBACK
    port: int | None = None  # The chain's; the nodes take those after it. None for any free ones.

    @property
    def is_local(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback

    def multiaddr(self, node: int) -> str:
        """Return the multiaddr that the node with this index listens on."""
        port = free_port() if self.port is None else self.port + 1 + node
        return f"/ip{ipaddress.ip_address(self.host).version}/{self.host}/tcp/{port}"

    def require_free_ports(self, nodes: int, *, for_chain: bool) -> None:
        """Check the ports before anything is deployed, since the network file fixes them."""
        if self.port is None:
            return
        first_port = self.port if for_chain else self.port + 1
        for port in range(first_port, self.port + 1 + nodes):
            if why := bind_error(self.host, port):
                raise UserError(
                    f"Cannot listen on {self.host} port {port}: {why}. --host must be an address "
                    f"of this machine, with --port and the {nodes} ports after it free."
                )


def listen_config_from_flags(host: str | None, port: int | None) -> ListenConfig | None:
    """Check `--host` and `--port`, and return None if neither was given."""
    if host is None and port is None:
        return None
    try:
        ip = ipaddress.ip_address(LOOPBACK if host is None else host)
    except ValueError:
        ip = None
    if ip is None or ip.is_unspecified or ip.is_multicast or "%" in str(ip):
        raise UserError(
            f"--host {host} is not an address that others can dial. "
            "Give this machine's IP address, such as 192.0.2.7."
        )
    return ListenConfig(str(ip), port or DEFAULT_PORT)


def listen_config_of(bootstrap_address: str) -> ListenConfig:
    """Work out where an existing network listens, from its first bootstrap address."""
    try:
        _, _, host, _, port, *_ = bootstrap_address.split("/")
        return ListenConfig(str(ipaddress.ip_address(host)), int(port) - 1)
    except ValueError as error:
        raise UserError(
            f"The first bootstrap address in network.toml, {bootstrap_address!r}, must be this "
            "machine's, such as /ip4/192.0.2.7/tcp/4001/p2p/12D3Koo…."
        ) from error
