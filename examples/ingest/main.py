"""A service that takes in documents, a page at a time. Run it here with `yatta serve`.

It has no logins, so keep it on loopback. A real one would take the tenant from its user's.
"""

import asyncio
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import documents
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

import yatta

MAX_BYTES, MAX_LINES = 2 << 20, 200_000

documents.FOLDER.mkdir(exist_ok=True)
runtime = yatta.create_runtime(
    cpu_workers=3, subsystems=[yatta.define_subsystem("documents", documents)]
)
jobs = yatta.jobs.JobQueue(documents.FOLDER / "jobs.db", runtime=runtime)


async def upload(request: Request) -> Response:
    try:
        tenant = jobs.options(group=request.query_params.get("tenant", ""))
    except ValueError:
        raise HTTPException(422, "Name the tenant, in up to 150 characters.") from None
    text, upload_id = await _text_of(request), uuid4()
    await asyncio.to_thread(documents.file_of(upload_id).write_text, text, "utf-8")
    return _described(await tenant.enqueue(documents.ingest, upload_id), 202)


async def status(request: Request) -> Response:
    return _described(await _job_of(request))


async def cancel(request: Request) -> Response:
    return _described(await jobs.cancel((await _job_of(request)).id))


async def _text_of(request: Request) -> str:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BYTES:
            raise HTTPException(413, f"An upload may take {MAX_BYTES >> 20} MiB.")
    try:
        lines = body.decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise HTTPException(422, f"The upload is not UTF-8, at byte {error.start}.") from None
    if len(lines) > MAX_LINES:
        raise HTTPException(413, f"An upload may have {MAX_LINES:,} lines.")
    return "\n".join(lines)


async def _job_of(request: Request) -> yatta.jobs.Job:
    with suppress(yatta.jobs.JobNotFoundError):
        if (job := await jobs.get(request.path_params["id"])).handler == "ingest":
            return job
    raise HTTPException(404, "There is no such upload.")


def _described(job: yatta.jobs.Job, status: int = 200) -> Response:
    fields = {"id": job.id, "state": job.state, "progress": job.progress, "result": job.result}
    return JSONResponse(fields, status)


routes = [
    Route("/", lambda _: FileResponse(Path(__file__).with_name("index.html"))),
    Route("/uploads", upload, methods=["POST"]),
    Route("/uploads/{id}", status),
    Route("/uploads/{id}/cancel", cancel, methods=["POST"]),
]
app = yatta.asgi.RuntimeMiddleware(Starlette(routes=routes), runtime=runtime, jobs=jobs)
