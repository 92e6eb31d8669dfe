"""Loopback ports that can be named before anything listens on them."""

import secrets
import socket

from protocol.errors import LocalError


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        # The last run's closed connections linger, and are no obstacle.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def free_port() -> int:
    """From below the range that the system hands to outgoing connections, so it stays free."""
    for _ in range(100):
        if is_free(port := 20_000 + secrets.randbelow(10_000)):
            return port
    raise LocalError("No free port was found for the bootstrap peer.")
