import socket
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest

from bootstrap.chain import server
from protocol.errors import LocalError

JSON = {"Content-Type": "application/json"}


@contextmanager
def echo_server():
    with server.RpcServer("127.0.0.1", 0, lambda body: body) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        try:
            yield lambda: closing(HTTPConnection(*running.server_address, timeout=60))
        finally:
            running.shutdown()


def echo(connection, body):
    connection.request("POST", "/", body, JSON)
    return connection.getresponse().read()


def test_a_connection_is_kept_alive():
    with echo_server() as dial, dial() as connection:
        assert echo(connection, b"1") == b"1"
        first_socket = connection.sock
        assert len(echo(connection, bytes(server.MAX_BODY_BYTES))) == server.MAX_BODY_BYTES
        assert connection.sock is first_socket is not None


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (JSON | {"Content-Length": str(server.MAX_BODY_BYTES + 1)}, 413),
        (JSON | {"Content-Length": "9" * 5000}, 413),
        (JSON | {"Content-Length": "-1"}, 411),
        ({"Content-Type": "text/plain"}, 415),
    ],
)
def test_a_bad_request_is_refused_before_its_body_is_read(headers, status):
    with echo_server() as dial, dial() as connection:
        connection.request("POST", "/", headers=headers)
        assert connection.getresponse().status == status


def test_connections_are_limited(monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 1)
    with echo_server() as dial, dial() as first, dial() as second:
        assert echo(first, b"1") == b"1"
        with pytest.raises(OSError):
            echo(second, b"2")


def test_a_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(LocalError, match="--port"):
        server.RpcServer(*taken.getsockname(), bytes)
