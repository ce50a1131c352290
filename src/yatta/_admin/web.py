"""The admin port: three read-only paths."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Protocol

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from yatta._admin import families
from yatta._admin.report import Data
from yatta._pages import WebPage

_SCRIPTS = ("stacks.js", "plots.js", "tables.js", "jobs.js", "page.js")
_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::\d*)?")


class GetStatus(Protocol):
    async def __call__(self, *, stacks: bool = False) -> Data:
        """The status as it is now. With `stacks`, each running task has its `stack`."""


class AdminApp:
    """The ASGI app of the admin port. `loopback` says whether it listens on a loopback address."""

    def __init__(self, get_status: GetStatus, *, loopback: bool) -> None:
        self._get_status = get_status
        self._loopback = loopback
        self._page = WebPage(Path(__file__).with_name("page"), *_SCRIPTS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._answer(Request(scope))
        response.headers.update(self._page.headers)
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        # Check the Host header, against DNS rebinding: a web page can point a name of its own at
        # 127.0.0.1, and then read from this port.
        if self._loopback and not _is_loopback_host(request.headers.get("host", "")):
            return PlainTextResponse("Ask for this port as localhost or 127.0.0.1.\n", 403)
        if request.method not in ("GET", "HEAD"):
            return PlainTextResponse("This port is read-only.\n", 405, {"allow": "GET, HEAD"})
        match request.scope["path"]:
            case "/":
                return HTMLResponse(self._page.html)
            case "/status":
                stacks = request.query_params.get("stacks", "0")
                if stacks not in ("0", "1"):
                    return PlainTextResponse("Ask for stacks with ?stacks=1.\n", 400)
                status = await self._get_status(stacks=stacks == "1")
                return Response(json.dumps(status), media_type="application/json")
            case "/metrics":
                body = generate_latest(_StatusCollector(await self._get_status()))
                return Response(body, media_type="text/plain; version=0.0.4")
        return PlainTextResponse("There are /, /status and /metrics.\n", 404)


@dataclass
class _StatusCollector(Collector):
    """Presents one status to `prometheus_client` as a collector."""

    status: Data

    def collect(self) -> Iterable[Metric]:
        return families.of_service(self.status)


def _is_loopback_host(header: str) -> bool:
    """Whether a Host header is `localhost` or a loopback address, with or without a port."""
    found = _HOST.fullmatch(header.lower())
    if found is None:
        return False
    bracketed, plain = found.groups()
    return plain == "localhost" or is_loopback(bracketed or plain)


def is_loopback(address: str) -> bool:
    try:
        return ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False
