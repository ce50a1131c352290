"""Keeps worker processes away from the real database while their host runs Django's tests.

The test runner changes the databases, the mail backend and the job queue only in its own process.
A worker reads the settings afresh, so it would use the real ones. It cannot follow the runner
either: a test database may be in memory, and a `TestCase` never commits its rows.

Any worker may set Django up by itself, so this is not in `yatta.django`, and imports Django late.
"""

from __future__ import annotations

import sys
from typing import Any, Never

from yatta import _task_context
from yatta._errors import YattaError

_CONNECTION_MODULE = "django.db.backends.base.base"
# These make a test database without the mark that `has_test_environment` looks for, or before it.
_RUNNERS = "pytest_django.plugin", "django.core.management.commands.testserver"

is_host_testing = False  # in a worker


def has_test_environment() -> bool:
    """The runner has no hook, but its `setup_test_environment` leaves this mark."""
    # Another thread may be only part of the way through importing that module.
    return hasattr(getattr(sys.modules.get("django.test.utils"), "_TestState", None), "saved_data")


def are_running() -> bool:
    """In the host, which asks before each write to a worker."""
    return "django.db" in sys.modules and (
        has_test_environment() or any(name in sys.modules for name in _RUNNERS)
    )


def block_databases() -> None:
    """In a worker, for the rest of its life."""
    global is_host_testing
    if _task_context.process_context is None:  # it is inline, and uses the host's test database
        return
    if _CONNECTION_MODULE in sys.modules:
        sys.modules[_CONNECTION_MODULE].BaseDatabaseWrapper.ensure_connection = refuse
    elif not is_host_testing:
        sys.meta_path.insert(0, _ImportWatcher())
    is_host_testing = True


def refuse(*_: object) -> Never:
    raise YattaError(
        "Django's tests are running, and a worker process would use the real database. Run "
        "handlers inline: in a TransactionTestCase, or with pytest-django's transactional_db, "
        "make the call inside `with yatta.testing.inline(runtime):`."
    )


class _ImportWatcher:
    """A finder that finds nothing. It only learns that Django is about to load a database."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == _CONNECTION_MODULE:
            from django.db.backends.signals import connection_created

            connection_created.connect(_refuse_connection)


def _refuse_connection(connection: Any, **_: object) -> None:
    connection.close()
    block_databases()
    refuse()
