"""`yatta status`: fetches the status of a running service from its admin port, and prints it."""

from __future__ import annotations

import json
from contextlib import closing
from http.client import HTTPConnection, HTTPException

import click

from yatta._admin import table
from yatta._admin.text import printable

_TIMEOUT_S = 10


@click.command(context_settings={"show_default": True})
@click.option(
    "--admin-port",
    required=True,
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="The one that was given to `yatta serve` or `yatta work`.",
)
@click.option("--admin-host", default="127.0.0.1")
@click.option("--json", "as_json", is_flag=True, help="Print all of /status, as JSON.")
@click.option("--stacks", is_flag=True, help="Also show where each running task is.")
def status(admin_port: int, admin_host: str, as_json: bool, stacks: bool) -> None:
    """Show what is wrong with a running service, and its workers, counts, jobs and timeline."""
    where = f"{admin_host!r}, port {admin_port}"
    try:
        with closing(HTTPConnection(admin_host, admin_port, timeout=_TIMEOUT_S)) as connection:
            connection.request("GET", "/status?stacks=1" if stacks else "/status")
            response = connection.getresponse()
            body = response.read()
    except (OSError, HTTPException, UnicodeError) as error:
        raise click.ClickException(
            f"No answer from {where}: {printable(str(error))}. "
            "Is `yatta serve` running with --admin-port?"
        ) from None
    try:
        answer = json.loads(body)
        text = table.render(answer)
    except (ValueError, LookupError, TypeError):
        raise click.ClickException(
            f"The answer from {where} (HTTP {response.status}) is not a status. "
            "Is that the admin port, of a service that runs this version of Yatta?"
        ) from None
    click.echo(json.dumps(answer, indent=2) if as_json else text)
