"""A FastAPI service whose risky work all runs in Yatta. In this folder: yatta serve"""

import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated

import numpy
from fastapi import Body, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse
from func import exports, images, native, patterns
from request_log import request_id

import yatta

MAX_IMAGE_BYTES = 20 * 2**20

runtime = yatta.create_runtime(
    context=[request_id],
    subsystems=[
        yatta.define_subsystem("images", images, timeout_ms=10_000),
        yatta.define_subsystem("exports", exports, workload="io", timeout_ms=600_000),
        # By name, so that the host never loads what the model needs.
        yatta.define_subsystem("model", "func.model", workload="dedicated", setup="load"),
        # With workers of their own, hostile patterns and bad pointers hold up no other route.
        yatta.define_subsystem("patterns", patterns, workload="dedicated", timeout_ms=1_000),
        yatta.define_subsystem("native", native, workload="dedicated", on_crash="requeue"),
    ],
)

app = FastAPI()
app.add_middleware(yatta.asgi.RuntimeMiddleware, runtime=runtime, cancel_on_disconnect=True)


@app.middleware("http")
async def name_the_request(
    request: Request, call_next: Callable[[Request], Awaitable[Response]]
) -> Response:
    request_id.set(uuid.uuid4().hex[:8])
    response = await call_next(request)
    response.headers["x-request-id"] = request_id.get()
    return response


@app.post("/thumbnail")
async def thumbnail(request: Request, size: Annotated[int, Query(ge=1, le=1024)] = 128) -> Response:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_IMAGE_BYTES:
            raise HTTPException(413, f"An image can be at most {MAX_IMAGE_BYTES} bytes.")
    try:
        return Response(await runtime.run(images.thumbnail, data, size), media_type="image/png")
    except ValueError as error:
        raise HTTPException(422, str(error)) from None


@app.post("/score")
async def score(rows: list[tuple[float, float, float]]) -> list[float]:
    scores = await runtime.execute("model", "score", numpy.array(rows).reshape(-1, 3))
    return list(scores)


@app.get("/primes.csv")
async def export(count: Annotated[int, Query(ge=0)]) -> Response:
    async def lines() -> AsyncIterator[str]:
        async with runtime.stream(exports.primes_csv, count) as stream:
            async for line in stream:
                yield line

    return StreamingResponse(lines(), media_type="text/csv")


@app.post("/search")
async def search(pattern: Annotated[str, Body()], text: Annotated[str, Body()]) -> list[str]:
    try:
        return await runtime.run(patterns.find_all, pattern, text)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None


@app.get("/time")
async def format_time(year: int) -> str:
    return await runtime.run(native.new_year, year)
