"""`RuntimeMiddleware`: routes each ASGI scope to the lifespan, a probe or the app."""

from __future__ import annotations

from typing import TYPE_CHECKING

from yatta.asgi._disconnect import cancelled_on_disconnect
from yatta.asgi._failures import Exchange, listen_to_django, respond
from yatta.asgi._lifespan import Lifespan
from yatta.asgi._service import STATE_KEY, Service
from yatta.asgi._types import App, Receive, Scope, Send
from yatta.runtime import Runtime, create_runtime

if TYPE_CHECKING:
    from yatta.jobs import JobQueue


class RuntimeMiddleware:
    """Starts and stops a runtime with the app, answers probes, and maps failures to statuses.

    `jobs` is a queue whose jobs this app runs too. With no `runtime`, the app only enqueues.
    A probe's path can be None, to leave it to the app.
    """

    def __init__(
        self,
        app: App,
        *,
        runtime: Runtime | None = None,
        jobs: JobQueue | None = None,
        health_path: str | None = "/healthz",
        ready_path: str | None = "/readyz",
        cancel_on_disconnect: bool = False,
    ) -> None:
        if runtime is None and jobs is None:
            raise TypeError("Give RuntimeMiddleware a runtime; or jobs, if the app only enqueues")
        if not isinstance(runtime, Runtime | None):
            raise TypeError(f"runtime must be made by create_runtime(), and {runtime!r} was not")
        for option, path in (("health_path", health_path), ("ready_path", ready_path)):
            if path is not None and not (isinstance(path, str) and path.startswith("/")):
                raise ValueError(f"{option} must start with '/', or be None, not {path!r}")
        if jobs is not None:
            from yatta.asgi._jobs import check_queue

            check_queue(jobs, runtime)
        if runtime is None:
            runtime, jobs = create_runtime(cpu_workers=0, io_workers=0), None
        self.app = app
        self._http_app = cancelled_on_disconnect(app) if cancel_on_disconnect else app
        self._runtime = runtime
        self._jobs = jobs
        self._health_path = health_path
        self._ready_path = ready_path
        self._service: Service | None = None  # set by the lifespan
        listen_to_django()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._run_lifespan(scope, receive, send)
            return

        probe = None
        if scope.get("method") in ("GET", "HEAD"):
            probe = _route_path(scope)
            if probe == self._health_path:
                await respond(send, 200, {"status": "alive"})
                return
        if self._service is None:
            # No lifespan has run, because the server sends none or this app is mounted inside
            # another. So the first request starts the runtime.
            await self._runtime.start()
            if self._jobs is not None:
                from yatta.asgi._jobs import ensure_entered

                await ensure_entered(self._jobs)
        if probe is not None and probe == self._ready_path:
            await self._answer_readiness(send)
        elif scope["type"] == "http":
            await Exchange(send).run(self._http_app, scope, receive)
        else:
            await self.app(scope, receive, send)

    async def _run_lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._service = service = scope.get("state", {}).get(STATE_KEY) or Service()
        service.runtimes.append(self._runtime)
        queue = None
        if self._jobs is not None:
            from yatta.asgi._jobs import ServedQueue

            service.served_queues.append(queue := ServedQueue(self._jobs, service.queues))
        await Lifespan(self._runtime, queue, service, receive, send).run(self.app, scope)

    async def _answer_readiness(self, send: Send) -> None:
        stopping = self._service is not None and self._service.stopping
        reason = "the service is draining" if stopping else self._runtime.get_health().reason
        if reason is None:
            await respond(send, 200, {"status": "ready"})
        else:
            await respond(send, 503, {"status": "unready", "reason": reason})


def _route_path(scope: Scope) -> str:
    """The request's path below the root path, which only some servers put in front of it."""
    path: str = scope["path"]
    if root := scope.get("root_path"):
        # uvicorn joins a root of "/shop/" and "/cart" as "/shop//cart", and others with one slash.
        for prefix in (root, root.rstrip("/")):
            if f"{path}/".startswith(f"{prefix}/"):
                return path.removeprefix(prefix) or "/"
    return path
