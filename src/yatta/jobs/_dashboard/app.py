"""The dashboard's ASGI app. It never reads the path, and so can be mounted anywhere."""

from __future__ import annotations

import inspect
import json
import logging
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from yatta._errors import YattaError
from yatta._pages import WebPage
from yatta.db import DatabaseError
from yatta.jobs._control import QueueControl
from yatta.jobs._dashboard.actions import act
from yatta.jobs._dashboard.views import Views
from yatta.jobs._errors import JobNotFoundError

_log = logging.getLogger("yatta")

_MAX_BODY_BYTES = 2 << 20
_SCRIPTS = "actions.js", "overview.js", "list.js", "job.js", "page.js"
_STATUSES = {JobNotFoundError: 404, DatabaseError: 503}


class DashboardApp:
    def __init__(
        self, queue: QueueControl, authorize: Callable[[Request], object], is_read_only: bool
    ) -> None:
        self._queue, self._authorize, self._is_read_only = queue, authorize, is_read_only
        self._views = Views(queue)
        self._page = WebPage(Path(__file__).with_name("page"), *_SCRIPTS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif scope["type"] == "http":
            response = await self._answer(Request(scope, receive))
            response.headers.update(self._page.headers)
            await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        visitor = await run_in_threadpool(self._authorize, request)
        visitor = await visitor if inspect.isawaitable(visitor) else visitor
        if isinstance(visitor, Response):  # such as a redirect to a login page
            return visitor
        # Another framework's response, and an anonymous user, are true values that mean no.
        is_refusal = hasattr(visitor, "status_code") or not getattr(
            visitor, "is_authenticated", True
        )
        if not visitor or is_refusal:
            return PlainTextResponse("You may not see this page.\n", 403)
        if request.method in ("GET", "HEAD") and "json" not in request.query_params:
            return HTMLResponse(self._page.html)
        if not _is_from_the_page(request):
            return PlainTextResponse("Only the dashboard's own page may ask for this.\n", 403)
        if request.method not in ("GET", "POST") or (
            request.method == "POST" and self._is_read_only
        ):
            return PlainTextResponse("This dashboard cannot do that.\n", 405)
        try:
            if request.method == "GET":
                data = await self._views.show(dict(request.query_params))
            else:
                data = {"message": await self._act(request, visitor)}
        except (YattaError, ValueError, TypeError) as error:
            status = next((n for kind, n in _STATUSES.items() if isinstance(error, kind)), 400)
            return PlainTextResponse(str(error).encode(errors="backslashreplace"), status)
        body = json.dumps(data | {"is_read_only": self._is_read_only})
        return Response(body, media_type="application/json")

    async def _act(self, request: Request, visitor: object) -> str:
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > _MAX_BODY_BYTES:
                raise ValueError(f"A request may take {_MAX_BODY_BYTES >> 20} MiB.")
        if not isinstance(order := json.loads(body), dict):
            raise TypeError("A request must be a JSON object.")
        who = visitor if isinstance(visitor, str) else request.client and request.client.host
        what = {name: value for name, value in order.items() if name != "value"}
        outcome = "It did not finish."
        try:
            return (outcome := await act(self._queue, order))
        except Exception as error:
            outcome = f"It failed with {type(error).__name__}."
            raise
        finally:
            self._views.forget()
            # A warning, so that a log at the default level has it.
            extra = {"event": "dashboard_action"}
            _log.warning(
                "On the dashboard, %r asked for %.2000r. %r", who, what, outcome, extra=extra
            )


def _is_from_the_page(request: Request) -> bool:
    """A form cannot set the header. A script elsewhere can, if the app's CORS policy is lax."""
    headers = request.headers
    if "x-yatta-dashboard" not in headers:
        return False
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] == "same-origin"
    # Browsers send that one only over HTTPS, or to their own machine.
    return "origin" not in headers or urlsplit(headers["origin"]).netloc == headers.get("host")
