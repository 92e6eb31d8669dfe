"""The files that clients have uploaded, kept in the home until they are deleted."""

import os
import re
import shutil
import time
from collections.abc import AsyncIterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import trio

from node.api.errors import RefusalError
from node.api.openai.form import Form, Write
from node.api.openai.paging import new_stamp
from node.common.files import atomic_writer
from node.store.database import Database
from protocol.codec import TaggedRecord
from protocol.errors import LocalError

FILE_PREFIX = "file-"
PURPOSE = "fine-tune"
MAX_FILE_BYTES = 512 * 2**20
MAX_TOTAL_BYTES = 8 * 2**30
MAX_FILES = 10_000


class Upload(TaggedRecord, frozen=True):
    TAG = "Upload"

    id: str
    filename: str
    size_bytes: int
    created_at: int


class Uploads:
    def __init__(self, folder: Path, database: Database) -> None:
        self._folder = folder
        self._database = database
        self._kept = {upload.id: upload for upload in database.all(Upload)}
        self._arriving: dict[str, int] = {}  # Bytes so far, by id.
        for left in folder.glob(f"{FILE_PREFIX}*"):
            if left.name not in self._kept:  # The node stopped while it was arriving.
                shutil.rmtree(left, ignore_errors=True)

    def all(self) -> list[Upload]:
        return list(self._kept.values())

    def get(self, file_id: str) -> Upload | None:
        return self._kept.get(file_id)

    def path(self, upload: Upload) -> Path:
        return self._path(upload.id, upload.filename)

    def delete(self, upload: Upload) -> None:
        self._database.delete(Upload, [upload.id])
        del self._kept[upload.id]
        shutil.rmtree(self._folder / upload.id, ignore_errors=True)

    async def receive(self, content_type: str, chunks: AsyncIterable[bytes]) -> Upload:
        """If it fails or is cancelled, nothing of it is kept."""
        if len(self._kept) + len(self._arriving) >= MAX_FILES:
            raise _too_large(f"This node keeps at most {MAX_FILES:,} files. Delete some.")
        file_id = FILE_PREFIX + new_stamp()
        self._arriving[file_id] = 0
        try:
            filename = await self._store(file_id, content_type, chunks)
            upload = Upload(file_id, filename, self._arriving[file_id], int(time.time()))
            self._database.put(file_id, upload)
            self._kept[file_id] = upload
            return upload
        except OSError as error:
            raise LocalError(f"Cannot keep it in {self._folder}: {error.strerror}.") from error
        finally:
            del self._arriving[file_id]
            if file_id not in self._kept:
                shutil.rmtree(self._folder / file_id, ignore_errors=True)

    async def _store(self, file_id: str, content_type: str, chunks: AsyncIterable[bytes]) -> str:
        filename, stack = "", ExitStack()
        file: IO[bytes]

        def open_file(name: str) -> Write:
            nonlocal filename, file
            filename = re.split(r"[/\\]", name)[-1][-255:]
            file = stack.enter_context(atomic_writer(self._path(file_id, filename)))
            return write

        def write(data: bytes) -> None:
            self._arriving[file_id] += len(data)
            self._require_room(file_id)
            file.write(data)

        with stack:
            form = Form(content_type, open_file)
            async for chunk in chunks:
                form.feed(chunk)
            form.finish()
            _check_fields(form.fields)
            if not self._arriving[file_id]:
                raise RefusalError("The file is empty. Add the rows to train on.", param="file")
            # In a thread first, since it can take seconds and the node has deadlines.
            await trio.to_thread.run_sync(lambda: os.fsync(file.fileno()))
        return filename

    def _require_room(self, file_id: str) -> None:
        if self._arriving[file_id] > MAX_FILE_BYTES:
            raise _too_large(
                f"The file is over {MAX_FILE_BYTES:,} bytes. Compress it with gzip, or use "
                "`peertune submit`."
            )
        kept_bytes = sum(upload.size_bytes for upload in self._kept.values())
        if kept_bytes + sum(self._arriving.values()) > MAX_TOTAL_BYTES:
            raise _too_large(f"This node keeps {MAX_TOTAL_BYTES:,} bytes of files. Delete some.")

    def _path(self, file_id: str, filename: str) -> Path:
        """It keeps its suffixes, which help to tell its format."""
        name = re.sub(r"[^A-Za-z0-9._-]", "_", filename)[-100:]
        return self._folder / file_id / (name if name[:1] not in ("", ".") else f"data{name}")


def _check_fields(fields: Mapping[str, bytearray]) -> None:
    if unknown := sorted(name.partition("[")[0] for name in fields.keys() - {"purpose"}):
        message = f"{unknown[0]} is not supported. Send only file and purpose."
        raise RefusalError(message, param=unknown[0], code="unsupported_parameter")
    purpose = fields.get("purpose", b"").decode(errors="replace")
    if purpose != PURPOSE:
        message = f'The purpose "{purpose}" is not supported. Use "{PURPOSE}".'
        raise RefusalError(message, param="purpose", code="unsupported_value")


def _too_large(message: str) -> RefusalError:
    return RefusalError(message, status=413, param="file", code="file_too_large")
