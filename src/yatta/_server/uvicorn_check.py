"""Tries the installed uvicorn, so that one that Yatta cannot drive fails at once, and clearly.

The server extends uvicorn's HTTP protocol, which any release may change. Most releases do not, so
this serves one request through it instead of refusing versions that it has not seen.
"""

from __future__ import annotations

import asyncio
import logging
import socket
from dataclasses import replace
from operator import attrgetter

from yatta._server.config import ServeConfig, ServeError
from yatta.asgi._service import Service
from yatta.asgi._types import Receive, Scope, Send

OLDEST = "0.40.0"
NEWEST_TESTED = "0.58.0"
_TIMEOUT_S = 10.0

# What the server uses of a connection only in rare cases, which one request would not show.
_NAMES = (
    "_should_upgrade",
    "handle_websocket_upgrade",
    "send_400_response",
    "shutdown",
    "flow.resume_reading",
    "headers",
    "pipeline.popleft",
    "url",
    "cycle.disconnected",
    "cycle.message_event._waiters",
    "cycle.more_body",
    "cycle.waiting_for_100_continue",
    "cycle.response_complete",
    "cycle.response_started",
)


def check_uvicorn(config: ServeConfig) -> None:
    """Raise ServeError unless a request can be served, as it would be during a drain."""
    name = "uvicorn"
    logging.disable()  # a failure is told in one line, without uvicorn's tracebacks
    try:
        import uvicorn

        name = f"uvicorn {uvicorn.__version__}"
        asyncio.run(asyncio.wait_for(_serve_one_request(config), _TIMEOUT_S))
    except Exception as error:
        raise ServeError(
            f"`yatta serve` cannot drive {name}: {error!r}. Install a version that it is tested "
            f"with, `pip install 'uvicorn>={OLDEST},<={NEWEST_TESTED}'`, or run the app on "
            "another ASGI server. The rest of Yatta does not use uvicorn."
        ) from None
    finally:
        logging.disable(logging.NOTSET)


async def _serve_one_request(config: ServeConfig) -> None:
    from yatta._server.http import HttpServer

    # The user's time limit may be too short for even this request.
    server = HttpServer(_app, Service(), replace(config, header_timeout_ms=int(_TIMEOUT_S * 1000)))
    await server.start_app()
    ours, theirs = socket.socketpair()
    with ours:
        ours.setblocking(False)
        ours.send(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n")
        server.end_keep_alive()
        connection = server.adopt(theirs)
        response = await asyncio.get_running_loop().sock_recv(ours, 4096)
    if not (response.startswith(b"HTTP/1.1 204") and b"connection: close" in response):
        raise RuntimeError(f"a trial request was answered with {response[:80]!r}")
    attrgetter(*_NAMES)(connection)
    connection.hang_up()
    await server.stop_app(until=0)


async def _app(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})
    else:
        for _ in ("startup", "shutdown"):
            await send({"type": f"{(await receive())['type']}.complete"})
