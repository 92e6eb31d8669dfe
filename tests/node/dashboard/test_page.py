"""The dashboard's files, and how they are served."""

import re

import httpx
import pytest
from starlette.applications import Starlette

from node.dashboard.page import ASSETS, page_routes


async def get(path):
    transport = httpx.ASGITransport(Starlette(routes=page_routes()))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        return await client.get(path)


async def test_every_file_is_served_under_a_policy_that_allows_no_other_origin():
    files = {f"/assets/{path.name}": path for path in ASSETS.iterdir()}
    for route, path in (files | {"/": ASSETS / "index.html"}).items():
        response = await get(route)
        policy = dict(
            x.split(" ", 1) for x in response.headers["content-security-policy"].split("; ")
        )
        assert response.content == path.read_bytes()
        assert policy["default-src"] == policy["trusted-types"] == "'none'"
        assert policy.pop("require-trusted-types-for") == "'script'"
        assert set(policy.values()) == {"'self'", "'none'"}


@pytest.mark.parametrize("name", ["missing.js", "..%2Fpage.py", "%2e%2e", "%00"])
async def test_nothing_else_is_served(name):
    assert (await get(f"/assets/{name}")).status_code == 404


def test_no_script_turns_text_into_markup():
    scripts = {path.name: path.read_text() for path in ASSETS.glob("*.js")}
    sink = re.compile(r"(inner|outer|insertAdjacent|set)HTML|document\.write|DOMParser|eval\(")
    assert [name for name, text in scripts.items() if sink.search(text)] == []
    assert [name for name, text in scripts.items() if "createElement" in text] == ["dom.js"]
