"""Two models behind FastAPI. Start it with `make demo-models`, or in this folder:

    yatta serve app:app --max-body-bytes 65536
    curl 127.0.0.1:4000/embed --json '{"text": "A cat sat on the mat."}'
    curl 127.0.0.1:4000/generate --no-buffer --json '{"prompt": "Once upon a time"}'

The models are named, never imported, so only their workers load ONNX Runtime and PyTorch.
"""

import re
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Body, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import AfterValidator

import yatta

# Hugging Face's client and ONNX Runtime both report usage unless they are told not to.
NO_TELEMETRY = {"DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}

runtime = yatta.create_runtime(
    cpu_workers=0,
    io_workers=0,
    mount_timeout_ms=30 * 60_000,  # the first start downloads 450 MB
    subsystems=[
        yatta.define_subsystem(
            "embeddings", "embeddings", workload="dedicated", setup="load", env=NO_TELEMETRY
        ),
        yatta.define_subsystem(
            "language",
            "language",
            workload="dedicated",
            setup="load",
            env=NO_TELEMETRY,
            timeout_ms=120_000,
            # When a client leaves, the model finishes its token and stops. It is never killed.
            on_cancel="abandon",
        ),
    ],
)

app = FastAPI()
app.add_middleware(yatta.asgi.RuntimeMiddleware, runtime=runtime, cancel_on_disconnect=True)


@app.exception_handler(RequestValidationError)
async def refuse(request: Request, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own answer repeats the input, and so is a 500 for a lone surrogate or NaN."""
    reasons = (f"{each['loc'][-1]}: {each['msg']}" for each in error.errors())
    return JSONResponse({"detail": "; ".join(reasons)}, 422)


def check_text(text: str) -> str:
    if not text.strip():
        raise ValueError("the text is empty")
    if re.search(r"[\0\ud800-\udfff]", text):
        raise ValueError("the text contains NUL or a lone surrogate")
    return text


Text = Annotated[str, AfterValidator(check_text)]


@app.post("/embed")
async def embed(text: Annotated[Text, Body(embed=True, max_length=2000)]) -> list[float]:
    try:
        vector: list[float] = await runtime.execute("embeddings", "embed", text)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
    return vector


@app.post("/generate")
async def generate(
    # A character is at most four tokens, so these two limits fit the model's context of 1 024.
    prompt: Annotated[Text, Body(max_length=200)],
    max_tokens: Annotated[int, Body(ge=1, le=200)] = 50,
    seed: Annotated[int, Body(ge=0, lt=2**32)] = 0,
) -> StreamingResponse:
    async def pieces() -> AsyncIterator[str]:
        handler = yatta.ref("language", "generate")
        async with runtime.stream(handler, prompt, max_tokens, seed) as stream:
            async for piece in stream:
                yield piece

    return StreamingResponse(pieces(), media_type="text/plain")
