"""What `manage.py check` reports of a project's queue. Nothing here opens a database."""

from __future__ import annotations

import os
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

from django.core import checks
from django.db import connections

from yatta.jobs._control import QueueControl
from yatta.runtime._control import lifecycle_of


def check_subsystems(queue: QueueControl, queue_names: set[str]) -> Iterator[checks.Warning]:
    if queue.runtime is None:  # the tasks are run by a program that is not in sight
        return
    subsystems = {each.name for each in lifecycle_of(queue.runtime).settings.subsystems}
    for name in sorted(queue_names - subsystems):
        yield checks.Warning(
            f"The runtime has no subsystem to run the tasks of the queue {name!r}.",
            hint=f"Give it define_subsystem({name!r}, 'yatta.django.tasks').",
            id="yatta.W001",
        )


def check_transaction_modes(queue: QueueControl) -> Iterator[checks.Warning]:
    for database in connections.all():
        if database.vendor != "sqlite" or not queue.is_in_file(_file(database.settings_dict)):
            continue
        mode = database.settings_dict["OPTIONS"].get("transaction_mode")
        if str(mode).upper() not in ("IMMEDIATE", "EXCLUSIVE"):
            yield checks.Warning(
                f"The database {database.alias!r} shares its file with the job queue, and its "
                "transactions are not IMMEDIATE. An atomic block that reads and then writes will "
                'fail with "database is locked" whenever a job was written in between.',
                hint=f'Put "transaction_mode": "IMMEDIATE" in '
                f'DATABASES[{database.alias!r}]["OPTIONS"].',
                id="yatta.W002",
            )


def _file(settings: dict[str, str]) -> str:
    name = os.fsdecode(settings["NAME"] or "")
    return unquote(urlsplit(name).path) if name.startswith("file:") else name
