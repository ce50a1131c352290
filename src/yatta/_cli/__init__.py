"""The `yatta` command.

    __init__.py  the command group, and the options of `yatta serve`
    init.py      `yatta init`
    status.py    `yatta status`
    scaffold/    the files that `yatta init` writes

It may import `_admin`, `_server` and the leaf modules (`_checks`, `_cores`, `_errors`,
`_platform`). Of the runtime, it may use only the public names and `yatta.runtime._control`.
"""

from __future__ import annotations

import sys

import click

from yatta._cli.init import init
from yatta._cli.status import status
from yatta._cores import usable_cores
from yatta._server.config import ServeConfig, ServeError

_MAX_PROCESSES = 1024
_DURATION = click.IntRange(0, 10**9)


@click.group()
@click.version_option(package_name="yatta-runtime", prog_name="yatta")
def main() -> None:
    """Supervised workers for Python services."""


def _process_count(context: click.Context, option: click.Parameter, value: str) -> int:
    """Parse `--processes`: a number, or `auto` for one member for each usable core."""
    if value == "auto":
        return usable_cores()
    if not (value.isdecimal() and 1 <= int(value) <= _MAX_PROCESSES):
        raise click.BadParameter(f"{value!r} is not 'auto' or a number from 1 to {_MAX_PROCESSES}.")
    return int(value)


@main.command(context_settings={"show_default": True})
@click.argument("app", default="main:app")
@click.option("--host", default="127.0.0.1", envvar="HOST", show_envvar=True)
@click.option(
    "--port", default=4000, envvar="PORT", show_envvar=True, type=click.IntRange(0, 65535)
)
@click.option(
    "--processes",
    default="1",
    metavar="N|auto",
    callback=_process_count,
    help="Members that share the port, each with its share of the cores.",
)
@click.option("--reload", is_flag=True, help="Restart when a source file changes.")
@click.option(
    "--drain-timeout-ms",
    default=10_000,
    type=_DURATION,
    metavar="MS",
    help="How long to wait for requests and tasks in flight.",
)
@click.option(
    "--pre-stop-ms",
    default=0,
    type=_DURATION,
    metavar="MS",
    help="How long to go on accepting after readiness has failed.",
)
@click.option(
    "--admin-port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="Serve a status page, /status and /metrics on this port.",
)
@click.option("--admin-host", default="127.0.0.1", help="The admin port asks for no password.")
@click.option("--log-format", default="text", type=click.Choice(["text", "json"]))
def serve(**options: object) -> None:
    """Serve the ASGI app APP (default: main:app).

    SIGINT and SIGTERM drain and stop it. SIGHUP restarts it onto new code, member by member.
    """
    # The server is imported only here, so that the other commands start quickly.
    from yatta._server.uvicorn_check import check_uvicorn

    try:
        check_uvicorn()
        from yatta._server import supervisor

        sys.exit(supervisor.serve(ServeConfig(**options)))  # type: ignore[arg-type]
    except ServeError as error:
        raise click.ClickException(str(error)) from None


main.add_command(init)
main.add_command(status)
