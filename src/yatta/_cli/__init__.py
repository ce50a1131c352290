"""The `yatta` command.

    __init__.py  the command group, and the options of `yatta serve` and `yatta work`
    jobs.py      `yatta jobs`; job_views.py is what it prints
    init.py      `yatta init`
    status.py    `yatta status`
    scaffold/    the files that `yatta init` writes

It may import `_admin`, `_server`, `jobs` and the leaf modules (`_checks`, `_cores`, `_errors`,
`_platform`). Of the runtime, it may use only the public names and `yatta.runtime._control`.
"""

from __future__ import annotations

import os
import sys

import click

from yatta._cli.init import init
from yatta._cli.jobs import jobs
from yatta._cli.status import status
from yatta._cores import usable_cores
from yatta._platform import fill_standard_streams
from yatta._server.config import ServeConfig, ServeError

_MAX_PROCESSES = 1024
_DURATION = click.IntRange(0, 10**9)
_FILE = click.Path(exists=True, dir_okay=False)


@click.group()
@click.version_option(package_name="yatta-runtime", prog_name="yatta")
def main() -> None:
    """Supervised workers for Python services."""
    fill_standard_streams()


def _process_count(context: click.Context, option: click.Parameter, value: str) -> int:
    """Parse `--processes`: a number, or `auto` for one member for each usable core."""
    if value == "auto":
        return usable_cores()
    if not (value.isdecimal() and 1 <= int(value) <= _MAX_PROCESSES):
        raise click.BadParameter(f"{value!r} is not 'auto' or a number from 1 to {_MAX_PROCESSES}.")
    return int(value)


def _root_path(context: click.Context, option: click.Parameter, value: str) -> str:
    """Parse `--root-path`. A slash at its end would be doubled in every request's path."""
    if value and not (value.startswith("/") and value.isascii()):
        raise click.BadParameter(f"{value!r} must start with '/', and be ASCII.")
    return value.rstrip("/")


# The options that `serve` and `work` share.
_processes = click.option(
    "--processes",
    default="1",
    metavar="N|auto",
    callback=_process_count,
    help="How many members to run, each with its share of the cores.",
)
_drain_timeout = click.option(
    "--drain-timeout-ms",
    default=10_000,
    type=_DURATION,
    metavar="MS",
    help="How long to wait for the work in flight.",
)
_admin_port = click.option(
    "--admin-port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="Serve a status page, /status and /metrics on this port.",
)
_admin_host = click.option(
    "--admin-host", default="127.0.0.1", help="The admin port asks for no password."
)
_log_format = click.option("--log-format", default="text", type=click.Choice(["text", "json"]))
_log_level = click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error", "critical"], case_sensitive=False),
    help="The least severe records to log. By default, info for Yatta and warning for the rest.",
)


@main.command(context_settings={"show_default": True})
@click.argument("app", default="main:app")
@click.option("--host", default="127.0.0.1", envvar="HOST", show_envvar=True)
@click.option(
    "--port", default=4000, envvar="PORT", show_envvar=True, type=click.IntRange(0, 65535)
)
@_processes
@click.option("--reload", is_flag=True, help="Restart when a source file changes.")
@_drain_timeout
@click.option(
    "--pre-stop-ms",
    default=0,
    type=_DURATION,
    metavar="MS",
    help="How long to go on accepting after readiness has failed.",
)
@_admin_port
@_admin_host
@_log_format
@_log_level
@click.option("--access-log/--no-access-log", default=False, help="Log each request.")
@click.option(
    "--max-header-bytes",
    default=ServeConfig.max_header_bytes,
    type=click.IntRange(256),
    metavar="BYTES",
    help="A request whose line and headers are longer gets 431.",
)
@click.option(
    "--max-body-bytes",
    default=ServeConfig.max_body_bytes,
    type=click.IntRange(0),
    metavar="BYTES",
    help="A request whose body is longer gets 413. 0 is no limit.",
)
@click.option(
    "--header-timeout-ms",
    default=ServeConfig.header_timeout_ms,
    type=click.IntRange(1, 10**9),
    metavar="MS",
    help="How long a client may take to send a request's line and headers.",
)
@click.option(
    "--body-timeout-ms",
    default=ServeConfig.body_timeout_ms,
    type=_DURATION,
    metavar="MS",
    help="How long a client may send nothing of a body that the app waits for. 0 is no limit.",
)
@click.option(
    "--send-timeout-ms",
    default=ServeConfig.send_timeout_ms,
    type=_DURATION,
    metavar="MS",
    help="How long a client may take none of the data that waits for it. 0 is no limit.",
)
@click.option(
    "--timeout-keep-alive-ms",
    default=ServeConfig.timeout_keep_alive_ms,
    type=_DURATION,
    metavar="MS",
    help="How long a connection may be idle between requests.",
)
@click.option(
    "--proxy-headers/--no-proxy-headers",
    default=True,
    help="Take the client and the scheme from a trusted proxy's X-Forwarded headers.",
)
# Not `envvar`, which would take an empty variable, meaning no proxy, for an unset one.
@click.option(
    "--forwarded-allow-ips",
    default=lambda: os.environ.get("FORWARDED_ALLOW_IPS", "127.0.0.1,::1"),
    show_default="$FORWARDED_ALLOW_IPS, or 127.0.0.1,::1",
    metavar="LIST",
    help="The addresses and networks of trusted proxies, with commas between, or '*'.",
)
@click.option(
    "--root-path",
    default="",
    metavar="PATH",
    callback=_root_path,
    help="The prefix that a proxy has taken off each request's path.",
)
@click.option("--ssl-certfile", type=_FILE, help="Serve HTTPS with this certificate chain.")
@click.option("--ssl-keyfile", type=_FILE, help="Its key, unless that is in the same file.")
@click.option("--ssl-keyfile-password", envvar="UVICORN_SSL_KEYFILE_PASSWORD", show_envvar=True)
@click.option("--ssl-ca-certs", type=_FILE, help="The authorities that sign clients' certificates.")
@click.option(
    "--ssl-cert-reqs",
    default=0,
    type=click.IntRange(0, 2),
    help="Whether a client's certificate is ignored (0), optional (1) or required (2).",
)
def serve(**options: object) -> None:
    """Serve the ASGI app APP (default: main:app).

    SIGINT and SIGTERM drain and stop it. SIGHUP restarts it onto new code, member by member.
    """
    _supervise(ServeConfig(**options))  # type: ignore[arg-type]


@main.command(context_settings={"show_default": True})
@click.argument("app", metavar="[QUEUE]", default="main:jobs")
@click.option("--subsystems", metavar="A,B", help="Mount and run only these.")
@_processes
@_drain_timeout
@_admin_port
@_admin_host
@_log_format
@_log_level
def work(**options: object) -> None:
    """Run the jobs and schedules of the JobQueue QUEUE (default: main:jobs), with no HTTP.

    SIGINT and SIGTERM drain and stop it. SIGHUP restarts it onto new code, member by member.
    """
    _supervise(ServeConfig(**options))  # type: ignore[arg-type]


def _supervise(config: ServeConfig) -> None:
    # The server is imported only here, so that the other commands start quickly.
    from yatta._server.uvicorn_check import check_uvicorn

    try:
        if config.serves_http or config.admin_port is not None:
            check_uvicorn(config)
        from yatta._server import supervisor

        sys.exit(supervisor.serve(config))
    except ServeError as error:
        raise click.ClickException(str(error)) from None


main.add_command(init)
main.add_command(jobs)
main.add_command(status)
