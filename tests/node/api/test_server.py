import re
import socket
from contextlib import closing

import openai
import pytest

from node.api.openai.routes import OpenAiRoutes
from node.api.server import choose_api_port, remember_api_port
from node.store.database import Database
from protocol.errors import UserError
from tests.node.api.served import OWN_PATHS, serving


def every_route(api):
    routes = [(min(route.methods), route.path) for route in OpenAiRoutes(api.manager).table()]
    routes = [(method, re.sub(r"{\w+}", "x", path)) for method, path in routes]
    return [*routes, *(("GET", path) for path in OWN_PATHS), ("POST", "/"), ("GET", "/nowhere")]


async def test_it_listens_on_loopback(api):
    assert api.url == f"http://127.0.0.1:{api.port}"


async def test_only_the_dashboards_files_need_no_token(api):
    public = []
    for method, path in every_route(api):
        if (await api.http.request(method, path)).status_code != 401:
            public.append((method, path))
    assert public == [("GET", "/"), ("GET", "/assets/app.js")]


async def test_a_near_miss_of_the_token_is_refused(api):
    for given in ("Bearer", api.token, f"Basic {api.token}", f"Bearer {api.token[:-1]}", b"B \xff"):
        reply = await api.http.get("/api/v1/node", headers={"Authorization": given})
        assert reply.status_code == 401
        assert "api.token" in reply.json()["error"]
    async with await api.raw("GET", "/assets/../api/v1/node", {"Authorization": "x"}) as stream:
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 404")


@pytest.mark.parametrize("header", [{"Host": "site.invalid"}, {"Origin": "http://site.invalid"}])
async def test_every_route_refuses_a_foreign_site_even_with_the_token(api, header):
    for method, path in every_route(api):
        reply = await api.http.request(method, path, headers=api.auth | header)
        assert reply.status_code == 403, path


async def test_names_that_only_look_local_are_foreign(api):
    async def status(**headers):
        return (await api.http.get("/api/v1/node", headers=api.auth | headers)).status_code

    for host in ("127.0.0.1.site.invalid", "localhost.invalid:80", "localhost:1@site.invalid"):
        assert await status(Host=host) == 403
    for origin in ("null", "http://127.0.0.1:1", f"{api.url}.site.invalid", "http://localhost"):
        assert await status(Origin=origin) == 403
    assert await status(Origin=api.url) == 200
    assert await status(Host="LocalHost:9000", Origin="http://localhost:9000") == 200


async def test_a_refusal_reaches_a_client_that_is_still_uploading(api):
    stranger = api.client.with_options(api_key="wrong", max_retries=0)
    with pytest.raises(openai.AuthenticationError) as raised:
        await stranger.files.create(file=("a.txt", b"x" * 2**24), purpose="fine-tune")
    assert (raised.value.code, raised.value.type) == ("invalid_api_key", "authentication_error")


async def test_an_unknown_route_is_named_in_openais_form(api):
    with pytest.raises(openai.NotFoundError) as raised:
        await api.client.chat.completions.create(model="m", messages=[])
    assert raised.value.body["message"] == "Not Found: POST /v1/chat/completions."


async def test_an_emptied_token_file_lets_nobody_in(tmp_path):
    (tmp_path / "api.token").write_text("\n")
    async with serving(tmp_path) as api:
        assert len(api.token) > 40
        reply = await api.http.get("/v1/files", headers={"Authorization": "Bearer"})
        assert reply.status_code == 401


async def test_the_port_lasts_across_restarts_while_it_is_free(tmp_path):
    with closing(Database(tmp_path / "ports.sqlite")) as database:
        async with serving(tmp_path, port=choose_api_port(None, database)) as first:
            remember_api_port(first.url, database)
            await first.files.list()
        async with serving(tmp_path, port=choose_api_port(None, database)) as second:
            assert (second.url, second.token) == (first.url, first.token)
        with socket.create_server(("127.0.0.1", first.port)):
            assert choose_api_port(None, database) == 0
            with pytest.raises(UserError, match="--api-port"):
                choose_api_port(first.port, database)
        assert choose_api_port(first.port, database) == first.port
