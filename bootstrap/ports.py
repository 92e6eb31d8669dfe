"""Finding TCP ports that are free, before anything listens on them."""

import secrets
import socket

from protocol.errors import LocalError


def bind_error(host: str, port: int) -> str | None:
    """Return why the port cannot be bound, or None if it can."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            # The last run's closed connections linger, and are no obstacle.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        return error.strerror or str(error)
    return None


def is_free(port: int) -> bool:
    return bind_error("127.0.0.1", port) is None


def free_port() -> int:
    """Pick a free port below the range for outgoing connections, so that it stays free."""
    for _ in range(100):
        if is_free(port := 20_000 + secrets.randbelow(10_000)):
            return port
    raise LocalError("No free port was found for the bootstrap peer.")
