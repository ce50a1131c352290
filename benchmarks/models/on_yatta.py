"""A plain Starlette route, for `yatta serve`."""

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import yatta
from benchmarks.models import model

settings = model.Settings.from_environment()
predict: model.Predict


def load() -> None:
    global predict
    predict = model.load(settings.folder)


@yatta.batched(max_size=model.BATCH_SIZE, split_on_failure=True)
def embed(texts: list[str]) -> list[bytes]:
    return predict(texts)


subsystem = yatta.define_subsystem(
    "model",
    __name__,
    workload="dedicated",
    workers=settings.workers,
    setup="load",
    timeout_ms=settings.deadline_ms,
    queue_timeout_ms=settings.deadline_ms / 2 if settings.capacity else None,
)
runtime = yatta.create_runtime(cpu_workers=0, io_workers=0, subsystems=[subsystem])


async def route(request: Request) -> Response:
    body = await request.json()
    return Response(await runtime.run(embed, body["text"]), media_type="application/octet-stream")


app = Starlette(routes=[Route("/embed", route, methods=["POST"])])
app.add_middleware(yatta.asgi.RuntimeMiddleware, runtime=runtime)
