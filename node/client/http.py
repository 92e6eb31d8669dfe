"""The HTTP client through which a command calls the node that runs in a home."""

import json
from typing import Any

import httpx

from node.store.home import Home
from protocol.errors import LocalError, UserError

PREFIX = "/api/v1"


class NodeNotRunningError(UserError):
    """No node answers in a home."""

    def __init__(self, home: Home) -> None:
        super().__init__(
            f"No node is running in {home.path}. Start one with `peertune node`, or name another "
            "home with --home (on a devnet: DIR/requester)."
        )


class NodeClient:
    """A client of a running node's own routes. It finds the URL and the token in the home."""

    def __init__(self, home: Home) -> None:
        self.home = home
        try:
            self.url: str = json.loads(home.runtime_file.read_text())["api_url"]
            token = home.api_token_file.read_text().strip()
        except (OSError, ValueError, KeyError):
            raise NodeNotRunningError(home) from None
        self._headers = {"Authorization": f"Bearer {token}"}

    def get(self, path: str, timeout_s: float | None = None) -> Any:
        return self._call("GET", path, None, timeout_s)

    def post(self, path: str, body: object = None) -> Any:
        return self._call("POST", path, body, None)

    def _call(self, method: str, path: str, body: object, timeout_s: float | None) -> Any:
        try:
            # Usually no time limit: preparing a job can mean downloading a model.
            response = httpx.request(
                method,
                self.url + PREFIX + path,
                content=None if body is None else json.dumps(body),
                headers=self._headers,
                timeout=timeout_s,
                trust_env=False,
                verify=False,  # Plain HTTP on loopback; loading certificates only costs time.
            )
        except httpx.TransportError:
            raise NodeNotRunningError(self.home) from None
        try:
            answer = response.json()
        except ValueError:  # A node that was killed has left its port to another program.
            raise NodeNotRunningError(self.home) from None
        if response.is_success:
            return answer
        if response.status_code in (400, 413):
            raise UserError(answer["error"])
        if response.status_code == 503:
            raise LocalError(answer["error"])
        raise LocalError(f"The node answered with status {response.status_code}. See its log.")
