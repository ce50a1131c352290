"""Keeps a worker process from running tasks while its host runs Django's tests.

The test runner changes the databases, the mail backend and the job queue only in its own process.
A worker reads the settings afresh, so it would use the real ones. It cannot follow the runner
either: a test database may be in memory, and a `TestCase` never commits its rows.

The runner has no hook, so this goes by how the host was started. That also holds for a worker that
starts before the test database is made.
"""

from __future__ import annotations

import os
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import PurePath
from typing import Any

from django.db.backends.signals import connection_created

from yatta import _task_context
from yatta._errors import YattaError

_PYTEST_VARIABLES = ("PYTEST_VERSION", "PYTEST_CURRENT_TEST", "PYTEST_XDIST_WORKER")
_PYTEST_PROGRAMS = ("pytest", "py.test", "pytest/__main__.py")

_has_pytest_set_variables = False


def install() -> None:
    """Call this in the fork server, whose parent is the host."""
    global _has_pytest_set_variables
    _has_pytest_set_variables = _has_parent_set_any(_PYTEST_VARIABLES)
    connection_created.connect(_refuse_connection)


def refuse_under_tests() -> None:
    if _is_host_testing():
        raise YattaError(
            "Django's tests are running, and a worker process would use the real database. Run "
            "handlers inline: in a TransactionTestCase, or with pytest-django's transactional_db, "
            "make the call inside `with yatta.testing.inline(runtime):`."
        )


def _refuse_connection(connection: Any, **_: object) -> None:
    """An import, a `setup` hook or an initializer can make a query outside any task."""
    if not _task_context.is_fork_server and _is_host_testing():
        connection.close()
        refuse_under_tests()


@cache
def _is_host_testing() -> bool:
    """Only a worker may ask. It has its host's `sys.argv`, and the fork server does not."""
    program, command = [*sys.argv, "", ""][:2]
    path = PurePath(program)
    if command in ("test", "testserver") or path.name == "runtests.py":
        return True
    is_pytest = _has_pytest_set_variables or any(map(path.match, _PYTEST_PROGRAMS))
    return is_pytest and find_spec("pytest_django") is not None


def _has_parent_set_any(names: tuple[str, ...]) -> bool:
    """A server that a test starts only inherits pytest's variables, and has no test database."""
    if not (present := [name for name in names if name in os.environ]):
        return False
    import psutil  # imported late, because only tests get this far

    try:
        inherited = psutil.Process(os.getppid()).environ()
    except psutil.Error:
        return True
    return any(os.environ[name] != inherited.get(name) for name in present)
