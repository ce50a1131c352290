"""What `yatta serve` and the middleware tell each other, by way of the lifespan's `state`."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from yatta.runtime import Runtime
from yatta.runtime._control import status_of

if TYPE_CHECKING:
    from yatta.asgi._jobs import ServedQueue
    from yatta.jobs import JobQueue

STATE_KEY = "yatta.service"


@dataclass
class Service:
    """The state of one server process, shared by the server and each `RuntimeMiddleware`."""

    # True when the whole service is stopping, which fails readiness. A member that is only being
    # replaced leaves it false, and so stays ready.
    stopping: bool = False
    # The drain's deadline on the monotonic clock, once `yatta serve` has begun a drain.
    drain_until: float | None = None
    # After a rolling restart: the wait for running jobs, which may go on past `drain_until`.
    finishing_jobs: asyncio.Task[None] | None = None
    runtimes: list[Runtime] = field(default_factory=list)
    queues: list[JobQueue] = field(default_factory=list)  # those that have been entered
    served_queues: list[ServedQueue] = field(default_factory=list)  # entered or not
    # A supervisor kills a member that is not yet serving without warning, so such a member must
    # hold no job. It enters its queues itself, once it serves.
    is_supervised: bool = False
    # How many calls of each handler were still in flight when a drain ran out.
    cut_short: dict[str, int] = field(default_factory=dict)

    async def wait_for_jobs(self) -> None:
        """Await this before shutting a runtime down. It waits only after a rolling restart."""
        if self.finishing_jobs is not None:
            await asyncio.wait([self.finishing_jobs])

    def note_cut_short(self, counts: Counter[str]) -> str:
        """Record the calls that a drain cuts short. Returns a sentence that names them."""
        self.cut_short = dict(Counter(self.cut_short) | counts)
        names = ", ".join(f"{name!r} ({count})" for name, count in counts.most_common())
        return f" Cut short: {names}." if names else ""


def active_handlers(runtimes: Iterable[Runtime]) -> Counter[str]:
    """How many calls and jobs of each handler have not ended."""
    counts = Counter[str]()
    for runtime in set(runtimes):
        counts.update(status_of(runtime).active_handlers())
    return counts
