"""The files that clients have uploaded, kept in the home until they are deleted."""

import re
import shutil
import time
from pathlib import Path

import trio
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message

from node.api.errors import ApiError
from node.api.openai.paging import new_sortable_id
from node.common.files import atomic_writer
from node.store.database import Database
from protocol.codec import TaggedRecord
from protocol.errors import LocalError

FILE_PREFIX = "file-"
PURPOSE = "fine-tune"
MAX_FILE_BYTES = 512 * 2**20
MAX_TOTAL_BYTES = 8 * 2**30
MAX_FILES = 10_000
MAX_OVERHEAD_BYTES = 16 * 1024  # All that is not the file: headers, boundaries and other fields.
_MAX_PARTS = 16  # Starlette holds up to a megabyte of each in memory.


class Upload(TaggedRecord, frozen=True):
    """The stored record of one uploaded file."""

    TAG = "Upload"

    id: str
    filename: str
    size_bytes: int
    created_at: int


class Uploads:
    """The store of uploaded files, which holds them to its limits on size and number."""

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

    def at(self, path: Path) -> Upload | None:
        """Find the upload that is stored at `path`."""
        return self.get(path.parent.name)

    def path(self, upload: Upload) -> Path:
        return self._path(upload.id, upload.filename)

    def delete(self, upload: Upload) -> None:
        self._database.delete(Upload, [upload.id])
        del self._kept[upload.id]
        shutil.rmtree(self._folder / upload.id, ignore_errors=True)

    async def receive(self, request: Request) -> Upload:
        """Store the file in a multipart request. If that fails or is cancelled, nothing is kept."""
        if len(self._kept) + len(self._arriving) >= MAX_FILES:
            raise _too_large(f"This node keeps at most {MAX_FILES:,} files. Delete some.")
        file_id = FILE_PREFIX + new_sortable_id()
        self._arriving[file_id] = 0
        try:
            filename = await self._store(file_id, request)
            upload = Upload(file_id, filename, self._arriving[file_id], int(time.time()))
            self._database.put(file_id, upload)
            self._kept[file_id] = upload
            return upload
        except HTTPException as error:
            raise ApiError(f"The form is malformed: {error.detail}", param="file") from error
        except OSError as error:
            raise LocalError(f"Cannot keep it in {self._folder}: {error.strerror}.") from error
        finally:
            del self._arriving[file_id]
            if file_id not in self._kept:
                shutil.rmtree(self._folder / file_id, ignore_errors=True)

    async def _store(self, file_id: str, request: Request) -> str:
        """Write the form's file to its place, and return its name."""
        received_bytes = 0

        async def receive_within_limits() -> Message:
            nonlocal received_bytes
            message = await request.receive()
            received_bytes += len(message.get("body", b""))
            self._reserve(file_id, max(0, received_bytes - MAX_OVERHEAD_BYTES))
            return message

        limited = Request(request.scope, receive_within_limits)
        async with limited.form(max_files=_MAX_PARTS, max_fields=_MAX_PARTS) as form:
            file = _only_file(form)
            if received_bytes - (file.size or 0) > MAX_OVERHEAD_BYTES:
                message = f"Apart from its file, the form is over {MAX_OVERHEAD_BYTES:,} bytes."
                raise ApiError(message, status=413)
            await _check_fields(form)
            if not file.size:
                raise ApiError("The file is empty. Add the rows to train on.", param="file")
            self._reserve(file_id, file.size)
            filename = re.split(r"[/\\]", file.filename or "")[-1][-255:]
            # In a thread, since it can take seconds and the node has deadlines.
            await trio.to_thread.run_sync(_copy, file, self._path(file_id, filename))
        return filename

    def _reserve(self, file_id: str, size_bytes: int) -> None:
        self._arriving[file_id] = size_bytes
        if size_bytes > MAX_FILE_BYTES:
            raise _too_large(
                f"The file is over {MAX_FILE_BYTES:,} bytes. Compress it with gzip, or use "
                "`peertune submit`."
            )
        kept_bytes = sum(upload.size_bytes for upload in self._kept.values())
        if kept_bytes + sum(self._arriving.values()) > MAX_TOTAL_BYTES:
            raise _too_large(f"This node keeps {MAX_TOTAL_BYTES:,} bytes of files. Delete some.")

    def _path(self, file_id: str, filename: str) -> Path:
        """Make a safe path that keeps the name's suffixes, which help to tell its format."""
        name = re.sub(r"[^A-Za-z0-9._-]", "_", filename)[-100:]
        return self._folder / file_id / (name if name[:1] not in ("", ".") else f"data{name}")


def _only_file(form: FormData) -> UploadFile:
    """Find the part called file. Starlette leaves out a part that was cut short."""
    files = [part for part in form.getlist("file") if isinstance(part, UploadFile)]
    if not files:
        raise ApiError(
            "The request has no part called file, or it was cut short. Send the file as "
            "multipart/form-data, with a filename.",
            param="file",
        )
    if len(files) > 1:
        raise ApiError("The form has two files. Upload one at a time.", param="file")
    return files[0]


async def _check_fields(form: FormData) -> None:
    if unknown := sorted(name.partition("[")[0] for name in form.keys() - {"file", "purpose"}):
        message = f"{unknown[0]} is not supported. Send only file and purpose."
        raise ApiError(message, param=unknown[0], code="unsupported_parameter")
    purpose = form.get("purpose", "")
    if isinstance(purpose, UploadFile):  # `requests` gives every part of `files=` a filename.
        purpose = (await purpose.read()).decode(errors="replace")
    if purpose != PURPOSE:
        message = f'The purpose "{purpose}" is not supported. Use "{PURPOSE}".'
        raise ApiError(message, param="purpose", code="unsupported_value")


def _copy(file: UploadFile, path: Path) -> None:
    with atomic_writer(path) as target:
        shutil.copyfileobj(file.file, target)


def _too_large(message: str) -> ApiError:
    return ApiError(message, status=413, param="file", code="file_too_large")
