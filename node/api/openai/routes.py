"""OpenAI's routes, under /v1 and at the root, so that either is a client's base URL."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from node.api.body_limit import LIMIT_BODY
from node.api.errors import ApiError
from node.api.openai.checkpoints import checkpoint_file, checkpoint_prefix, checkpoints_of
from node.api.openai.events import EventFeed, event_object, event_prefix
from node.api.openai.idempotency import HttpAttempt
from node.api.openai.job_manager import JobManager
from node.api.openai.job_records import JOB_PREFIX, FineTuningJob
from node.api.openai.objects import FileObject, job_object, result_files, uploaded_file
from node.api.openai.paging import MAX_PAGE, page
from node.api.openai.params import read_params
from node.api.openai.uploads import FILE_PREFIX

_JOBS = "/fine_tuning/jobs"
_DEFAULT_PAGE = 20
_CHECKPOINT_PAGE = 10


class OpenAiRoutes:
    """The handlers for OpenAI's files and fine-tuning jobs."""

    def __init__(self, manager: JobManager) -> None:
        self._manager = manager
        self._events = EventFeed(manager)

    def table(self) -> list[Route]:
        routes: list[tuple[str, str, Callable[[Request], Awaitable[Response]]]] = [
            ("POST", "/files", self._upload),
            ("GET", "/files", self._files),
            ("GET", "/files/{file}", self._file),
            ("DELETE", "/files/{file}", self._delete),
            ("GET", "/files/{file}/content", self._content),
            ("POST", _JOBS, self._create),
            ("GET", _JOBS, self._jobs),
            ("GET", _JOBS + "/{job}", self._job),
            ("POST", _JOBS + "/{job}/cancel", self._cancel),
            ("GET", _JOBS + "/{job}/events", self._list_events),
            ("GET", _JOBS + "/{job}/checkpoints", self._checkpoints),
            ("POST", _JOBS + "/{job}/pause", _refuse_to_pause),
            ("POST", _JOBS + "/{job}/resume", _refuse_to_pause),
        ]
        return [
            Route(
                base + path,
                handler,
                methods=[method],
                middleware=LIMIT_BODY if handler == self._create else (),
            )
            for base in ("/v1", "")
            for method, path, handler in routes
        ]

    async def _upload(self, request: Request) -> JSONResponse:
        upload = await self._manager.uploads.receive(request)
        return JSONResponse(uploaded_file(self._manager, upload).to_json())

    async def _files(self, request: Request) -> JSONResponse:
        manager, query = self._manager, request.query_params
        files = [uploaded_file(manager, upload) for upload in manager.uploads.all()]
        files += [
            file for record in manager.records.values() for file in result_files(manager, record)
        ]
        chosen = {file.id: file for file in files if query.get("purpose") in (None, file.purpose)}
        return JSONResponse(page(chosen, FileObject.to_json, query, FILE_PREFIX, MAX_PAGE))

    async def _file(self, request: Request) -> JSONResponse:
        return JSONResponse((await self._find_file(request)).to_json())

    async def _content(self, request: Request) -> FileResponse:
        file = await self._find_file(request)
        if not file.path.is_file():
            raise _not_found("file", file.id, "Its content was removed from the home.")
        kind = "application/octet-stream"
        return FileResponse(file.path, media_type=kind, filename=file.path.name)

    async def _delete(self, request: Request) -> JSONResponse:
        file = await self._find_file(request)
        if (upload := self._manager.uploads.get(file.id)) is None:
            raise ApiError(
                f"{file.filename} is part of a result that was paid for, so it is kept. To be rid "
                f"of it, delete {file.path.parent}."
            )
        self._manager.delete(upload)
        return JSONResponse({"object": "file", "id": file.id, "deleted": True})

    async def _create(self, request: Request) -> JSONResponse:
        attempt, body = HttpAttempt.from_headers(request.headers), await request.body()
        return JSONResponse(
            job_object(self._manager, self._manager.accept(read_params(body), attempt))
        )

    async def _jobs(self, request: Request) -> JSONResponse:
        manager, query = self._manager, request.query_params
        wanted = {
            name.removeprefix("metadata[").removesuffix("]"): value
            for name, value in query.items()
            if name.startswith("metadata[")
        }
        chosen = {
            record.id: record
            for record in manager.records.values()
            if wanted.items() <= (record.params.metadata or {}).items()
        }
        return JSONResponse(
            page(
                chosen, lambda record: job_object(manager, record), query, JOB_PREFIX, _DEFAULT_PAGE
            )
        )

    async def _job(self, request: Request) -> JSONResponse:
        return JSONResponse(job_object(self._manager, self._find_record(request)))

    async def _cancel(self, request: Request) -> JSONResponse:
        record = await self._manager.cancel(self._find_record(request))
        return JSONResponse(job_object(self._manager, record))

    async def _list_events(self, request: Request) -> JSONResponse:
        record, query = self._find_record(request), request.query_params
        events = self._events.of(record)
        return JSONResponse(page(events, event_object, query, event_prefix(record), _DEFAULT_PAGE))

    async def _checkpoints(self, request: Request) -> JSONResponse:
        record, query = self._find_record(request), request.query_params
        found = checkpoints_of(self._manager, record)
        return JSONResponse(page(found, dict, query, checkpoint_prefix(record), _CHECKPOINT_PAGE))

    def _find_record(self, request: Request) -> FineTuningJob:
        record_id = request.path_params["job"]
        if record_id not in self._manager.records:
            raise _not_found("fine_tuning_job", record_id, "The list of jobs gives their ids.")
        return self._manager.records[record_id]

    async def _find_file(self, request: Request) -> FileObject:
        manager, file_id = self._manager, request.path_params["file"]
        if upload := manager.uploads.get(file_id):
            return uploaded_file(manager, upload)
        for record in manager.records.values():
            if record.ending and file_id.startswith(FILE_PREFIX + record.ending.stamp):
                for file in result_files(manager, record):
                    if file.id == file_id:
                        return file
        if found := await checkpoint_file(manager, file_id):
            return found
        raise _not_found("file", file_id, "The list of files gives their ids.")


async def _refuse_to_pause(_request: Request) -> JSONResponse:
    message = "pause and resume are not supported: a trainer has a deadline. Cancel the job."
    raise ApiError(message, code="unsupported_operation")


def _not_found(kind: str, name: str, hint: str) -> ApiError:
    message = f"This node has no {kind.replace('_', ' ')} {name!r}. {hint}"
    return ApiError(message, status=404, param=f"{kind}_id", code=f"{kind}_not_found")
