"""What a member of `yatta work` runs in place of an HTTP server."""

from __future__ import annotations

import asyncio
import logging

from yatta._server.config import ServeError
from yatta.asgi import RuntimeMiddleware
from yatta.asgi._service import STATE_KEY, Service
from yatta.asgi._types import App, Message, Receive, Scope, Send
from yatta.runtime._control import job_runner_of

_log = logging.getLogger("yatta.serve")


def app_of(queue: object, name: str, subsystems: str | None) -> App:
    """An app that is only a lifespan, so that jobs start and stop as they do under `serve`."""
    from yatta.jobs import JobQueue
    from yatta.jobs._control import queue_control_of

    if not isinstance(queue, JobQueue):
        raise ServeError(f"{name!r} is not a JobQueue: its type is {type(queue).__name__}.")
    if (runtime := queue_control_of(queue).runtime) is None:
        raise ServeError(f"{name!r} has no runtime to run jobs: JobQueue(..., runtime=runtime).")
    if subsystems is not None:
        try:
            job_runner_of(runtime).keep_subsystems([n.strip() for n in subsystems.split(",")])
        except ValueError as error:
            raise ServeError(f"--subsystems: {error}") from None
    return RuntimeMiddleware(_nothing, runtime=runtime, jobs=queue)


async def _nothing(scope: Scope, receive: Receive, send: Send) -> None:
    pass


class JobsOnlyServer:
    """Plays a server's side of the lifespan protocol."""

    def __init__(self, app: App, service: Service) -> None:
        self._to_app = asyncio.Queue[Message]()
        self._from_app = asyncio.Queue[Message]()
        self._app = app
        self._scope = {"type": "lifespan", "state": {STATE_KEY: service}}

    async def start_app(self) -> bool:
        """Start the runtime, and check the database. Returns whether that succeeded."""
        self._to_app.put_nowait({"type": "lifespan.startup"})
        self._lifespan = asyncio.ensure_future(
            self._app(self._scope, self._to_app.get, self._from_app.put)
        )
        if (await self._from_app.get())["type"] == "lifespan.startup.complete":
            return True
        try:
            await self._lifespan
        except Exception:
            _log.exception("The jobs could not be started.", extra={"event": "failed_boot"})
        return False

    async def stop_app(self) -> None:
        """Drain until the service's deadline, and shut down."""
        self._to_app.put_nowait({"type": "lifespan.shutdown"})
        await self._lifespan
