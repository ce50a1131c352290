"""The dashboard of a queue.

app.py       the ASGI app: who may ask, and from where
views.py     what each view shows, as JSON
actions.py   what an operator can do
page/        its HTML, CSS and JavaScript, besides what is in `yatta._pages`
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from yatta import _checks as check
from yatta.jobs._control import queue_control_of
from yatta.jobs._queue import JobQueue

if TYPE_CHECKING:
    from starlette.requests import Request
    from starlette.types import ASGIApp


def dashboard(
    jobs: JobQueue, /, *, authorize: Callable[[Request], object], read_only: bool = False
) -> ASGIApp:
    """An ASGI app that shows a queue's jobs, with their arguments, and can change them.

    `authorize` is asked about every request, and may be async. It returns whether to allow it.
    """
    from yatta.jobs._dashboard.app import DashboardApp  # so that no worker imports Starlette

    if not isinstance(jobs, JobQueue):
        raise TypeError(f"dashboard() takes a JobQueue, not a {type(jobs).__name__}")
    if not callable(authorize):
        raise TypeError("authorize must be a function of the request, which says who is allowed")
    check.flag("read_only", read_only)
    return DashboardApp(queue_control_of(jobs), authorize, read_only)
