"""How a command reaches the node that runs in a home."""

import json
from typing import Any

import httpx

from node.store.home import Home
from protocol.errors import LocalError, UserError

PREFIX = "/api/v1"


class NodeNotRunningError(UserError):
    def __init__(self, home: Home) -> None:
        super().__init__(
            f"No node is running in {home.path}. Start one with `peertune node`, or name another "
            "home with --home (on a devnet: DIR/requester)."
        )


class NodeClient:
    def __init__(self, home: Home) -> None:
        self.home = home
        try:
            self.url: str = json.loads(home.runtime_file.read_text())["api_url"]
            token = home.api_token_file.read_text().strip()
        except (OSError, ValueError, KeyError):
            raise NodeNotRunningError(home) from None
        self._headers = {"Authorization": f"Bearer {token}"}

    def get(self, path: str) -> Any:
        return self._call("GET", path, None)

    def post(self, path: str, body: object = None) -> Any:
        return self._call("POST", path, body)

    def _call(self, method: str, path: str, body: object) -> Any:
        try:
            # No time limit: preparing a job can mean downloading a model.
            response = httpx.request(
                method,
                self.url + PREFIX + path,
                content=None if body is None else json.dumps(body),
                headers=self._headers,
                timeout=None,
                trust_env=False,
                verify=False,  # Plain HTTP on loopback; loading certificates only costs time.
            )
        except httpx.TransportError:
            raise NodeNotRunningError(self.home) from None
        if response.is_success:
            return response.json()
        if response.status_code == 400:
            raise UserError(response.json()["error"])
        if response.status_code == 503:
            raise LocalError(response.json()["error"])
        raise LocalError(f"The node answered with status {response.status_code}. See its log.")
