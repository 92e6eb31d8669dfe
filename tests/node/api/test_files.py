import random
from contextlib import suppress
from pathlib import Path

import openai
import pytest

from node.api.openai import uploads
from tests.node.api.served import ROWS, serving, until

FORM = {"Content-Type": "multipart/form-data; boundary=B"}
PURPOSE = b'--B\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nfine-tune\r\n'
FILE = b'--B\r\nContent-Disposition: form-data; name="file"; filename="a.txt"\r\n\r\nrows\r\n'
END = b"--B--\r\n"


def on_disk(api):
    return sorted(path for path in api.home.uploads.rglob("*") if path.is_file())


def spooled(api):
    """The state of each file in the home that is open, and has no name."""
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if link.readlink().is_relative_to(api.home.path) and link.stat().st_nlink == 0:
                found.append(link.stat())
    return found


@pytest.mark.parametrize("base", ["/v1", "/v1/", ""])
async def test_a_files_whole_life(api, base):
    files = api.client.with_options(base_url=api.url + base).files
    data = random.Random(0).randbytes(300_000) + b"\r\n--"
    made = await files.create(file=("données.csv.gz", data), purpose="fine-tune")
    assert (made.filename, made.bytes, made.purpose) == ("données.csv.gz", len(data), "fine-tune")
    assert await files.wait_for_processing(made.id) == await files.retrieve(made.id) == made
    assert (await files.content(made.id)).content == data
    assert (await files.list()).data == [made]
    assert [path.suffixes for path in on_disk(api)] == [[".csv", ".gz"]]
    assert (await files.delete(made.id)).deleted
    assert on_disk(api) == []
    for call in (files.retrieve, files.content, files.delete):
        with pytest.raises(openai.NotFoundError, match=made.id):
            await call(made.id)


async def test_paging_goes_on_past_files_that_were_deleted(api):
    made = [(await api.upload()).id for _ in range(5)]
    assert [file.id async for file in api.files.list(limit=2, order="asc")] == made
    assert (await api.files.list(purpose="fine-tune-results")).data == []
    deleted = [(await api.files.delete(file.id)).id async for file in api.files.list(limit=2)]
    assert deleted == made[::-1]


async def test_bad_paging_names_the_parameter(api):
    for name, value in [("limit", 0), ("limit", 10_001), ("after", "x"), ("order", "up")]:
        with pytest.raises(openai.BadRequestError) as raised:
            await api.files.list(**{name: value})
        assert raised.value.param == name


async def test_a_filename_cannot_leave_its_folder(api):
    for name in ("../../seed", "..", "..\\..\\api.token", "é" * 400 + ".csv"):
        made = await api.upload(name=name)
        assert [path.read_bytes() for path in (api.home.uploads / made.id).iterdir()] == [ROWS]


async def test_what_is_not_supported_is_refused_by_name(api):
    with pytest.raises(openai.BadRequestError, match='purpose "batch"'):
        await api.files.create(file=("a", ROWS), purpose="batch")
    with pytest.raises(openai.BadRequestError, match="expires_after is not supported"):
        expiry = {"anchor": "created_at", "seconds": 3600}
        await api.files.create(file=("a", ROWS), purpose="fine-tune", expires_after=expiry)
    with pytest.raises(openai.BadRequestError, match="empty"):
        await api.upload(b"")
    assert on_disk(api) == []


async def test_a_bad_form_is_refused_and_leaves_nothing(api):
    for headers, body, status, cause in [
        ({}, b"{}", 400, "multipart/form-data"),
        (FORM, b"--B\r\nnot a header\r\n\r\n", 400, "malformed"),
        (FORM, PURPOSE + FILE, 400, "cut short"),
        (FORM, PURPOSE + END, 400, "no part called file"),
        (FORM, PURPOSE + FILE + FILE + END, 400, "two files"),
        (FORM, FILE + PURPOSE + b"x" * 20_000 + b"\r\n" + END, 413, "Apart from its file"),
    ]:
        reply = await api.http.post("/v1/files", headers=api.auth | headers, content=body)
        assert reply.status_code == status
        assert cause in reply.json()["error"]["message"]
    assert list(api.home.uploads.glob("*")) == []
    reply = await api.http.post("/v1/files", headers=api.auth | FORM, content=FILE + PURPOSE + END)
    assert reply.json()["bytes"] == len(b"rows")


async def test_the_purpose_may_come_with_a_filename(api):
    parts = {"file": ("a.jsonl", ROWS), "purpose": ("purpose", b"fine-tune")}
    reply = await api.http.post("/v1/files", headers=api.auth, files=parts)
    assert (reply.json()["filename"], reply.json()["bytes"]) == ("a.jsonl", len(ROWS))


async def test_each_limit_is_met_exactly(api, monkeypatch):
    async def refusal(size):
        with pytest.raises(openai.APIStatusError) as raised:
            await api.upload(b"x" * size)
        assert raised.value.status_code == 413
        return raised.value.message

    monkeypatch.setattr(uploads, "MAX_FILE_BYTES", 1000)
    monkeypatch.setattr(uploads, "MAX_TOTAL_BYTES", 1500)
    monkeypatch.setattr(uploads, "MAX_FILES", 2)
    assert "over 1,000 bytes" in await refusal(1001)
    assert "over 1,000 bytes" in await refusal(2**24)
    await api.upload(b"x" * 1000)
    assert "1,500 bytes of files" in await refusal(501)
    await api.upload(b"x" * 500)
    assert "at most 2 files" in await refusal(1)
    assert len(on_disk(api)) == 2


async def test_an_upload_goes_to_a_private_file_in_the_home_and_is_dropped_with_its_connection(api):
    headers = FORM | {"Content-Length": 10**7}
    async with await api.raw("POST", "/v1/files", headers, PURPOSE + FILE + b"x" * 3_000_000):
        await until(lambda: any(each.st_size > 2_000_000 for each in spooled(api)))
        assert [each.st_mode & 0o077 for each in spooled(api)] == [0]
        assert (await api.files.list()).data == []
    await until(lambda: not spooled(api))
    assert on_disk(api) == []


async def test_an_upload_that_is_still_arriving_counts_towards_the_total(api, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_TOTAL_BYTES", 4_000_000)
    headers = FORM | {"Content-Length": 10**7}
    async with await api.raw("POST", "/v1/files", headers, PURPOSE + FILE + b"x" * 3_000_000):
        await until(lambda: any(each.st_size > 2_900_000 for each in spooled(api)))
        with pytest.raises(openai.APIStatusError, match="4,000,000 bytes of files"):
            await api.upload(b"x" * 1_200_000)


async def test_a_restart_keeps_whole_files_and_sweeps_the_rest(tmp_path):
    async with serving(tmp_path) as api:
        made = await api.upload()
    (api.home.uploads / "file-0").mkdir()
    async with serving(tmp_path) as api:
        assert (await api.files.content(made.id)).content == ROWS
        assert [path.name for path in api.home.uploads.iterdir()] == [made.id]
