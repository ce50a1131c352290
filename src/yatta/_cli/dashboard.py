"""Serves the dashboard for `yatta jobs dashboard`."""

from __future__ import annotations

import secrets
import socket
from contextlib import suppress

import click
import uvicorn
from starlette.requests import Request

from yatta.jobs import JobQueue, dashboard


def serve(queue: JobQueue, port: int, is_read_only: bool) -> None:
    # In the path, since a browser would send a cookie to every other port of this machine too.
    path = f"/{secrets.token_urlsafe(24)}/"

    def has_token(request: Request) -> bool:
        return secrets.compare_digest(request.scope["raw_path"], path.encode())

    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise click.ClickException(f"Cannot listen on port {port}: {error.strerror}.") from None
    app = dashboard(queue, authorize=has_token, read_only=is_read_only)
    config = uvicorn.Config(app, lifespan="off", log_level="warning", timeout_graceful_shutdown=2)
    with listener:
        click.echo(f"The dashboard is at http://127.0.0.1:{listener.getsockname()[1]}{path}")
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
