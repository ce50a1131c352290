"""What the core knows of those who wait for a task, and of the connection to a worker.

None of these methods may call back into the core.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

if TYPE_CHECKING:
    from yatta._wire.specs import Extras
    from yatta._wire.values import Packed

T = TypeVar("T")  # a task
S = TypeVar("S", contravariant=True)  # a subsystem


class Future(Protocol):
    """Where an outcome is delivered. One that is `done` already has been cancelled."""

    def done(self) -> bool: ...
    def set_result(self, result: object, /) -> None: ...
    def set_exception(self, error: BaseException, /) -> None: ...


class CallFuture(Future, Protocol):
    def may_begin(self) -> bool:
        """Asked as a task that is timed from its sending is sent. False if it was cancelled."""


class TaskObserver(Protocol):
    """Receives what a task produces besides its outcome. Most tasks have none."""

    @property
    def extras(self) -> Extras:
        """Tells the worker which of these events are wanted."""

    def on_item(self, item: Packed) -> None: ...
    def on_progress(self, body: bytes) -> None: ...
    def on_log(self, body: bytes) -> None: ...

    def on_reply(self, worker_id: str, began_at: float) -> None:
        """The worker has run the task."""

    def on_crash(self, worker_id: str, began_at: float, suspects: int) -> None:
        """The worker has died with it. This many calls may be at fault, or 0 if this one is not."""

    def on_release(self) -> None:
        """The worker has given the task back, or has died."""


class Usage(NamedTuple):
    memory_bytes: int
    cpu_s: float


class Link(Protocol[T, S]):
    """The connection to one worker. Requests arrive in the order in which they were made."""

    @property
    def pid(self) -> int | None: ...

    @property
    def lag_s(self) -> float:
        """How long a round trip may take when all is well."""

    def send(self, tasks: list[T]) -> None: ...

    def revoke(self) -> int | None:
        """Atomically take back every task that has not begun, and return how many that is.

        They are always the last ones sent. A living worker on another machine returns None, and its
        count comes later, to `Core.revoked`. After taking any back, send no more tasks until the
        worker has answered a `ping`: only then has it skipped the requests that were revoked.
        """

    def ping(self) -> None: ...
    def mount(self, subsystem: S) -> None: ...
    def unmount(self, subsystem: S) -> None: ...
    def interrupt(self, task: T) -> None: ...
    def request_stack(self) -> None: ...

    def request_live_stacks(self) -> None:
        """Ask where its tasks are, without disturbing them. Only if it `has_live_stacks`."""

    def credit(self, task: T, weight: int) -> None:
        """Tell a stream how much its reader has taken. A weight of 0 says that it has left."""

    def usage(self) -> Usage | None:
        """What the process is using, if that is known without asking it."""

    def poll(self) -> None:
        """Deliver now whatever the worker has already sent. The core itself never calls this."""

    def stop(self) -> None:
        """Ask the worker to run its teardown hooks and exit."""

    def kill(self) -> None:
        """End the worker. An exit is always reported afterwards, and soon."""

    def kill_now(self) -> None:
        """Any thread: kill a worker on this machine. The core itself never calls this."""
