"""The protocols between the runtime and a launcher, which runs workers here or on a cluster."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from yatta._wire.framing import Frame
from yatta._wire.shared_buffers import SharedBuffer
from yatta._wire.specs import WorkerNeeds


@dataclass(frozen=True)
class Origin:
    """What every worker inherits from its host, as it was when the runtime started."""

    cwd: str
    path: tuple[str, ...]  # the host's `sys.path`
    preload: tuple[str, ...]  # the modules that a fork server imports before it forks
    max_body_bytes: int  # the largest frame body to accept from a worker


class Ending(NamedTuple):
    """How a worker ended."""

    code: int | None = None
    signal: int | None = None
    stack: str | None = None  # its stack dumps
    trouble: str | None = None  # what the status cannot say, as in "could not be started: ..."
    used_mb: int | None = None  # if it was killed for passing its `hard_memory_limit_mb`


class Watcher(Protocol):
    """Receives the events of one worker.

    Its methods are called on the event loop, and never from inside `spawn`, `send` or `kill`.
    """

    def on_frames(self, frames: list[Frame]) -> None: ...

    def on_revoked(self, count: int) -> None:
        """Gives the count for a `Process.revoke` that returned None."""

    def on_garbage(self, what: str) -> None:
        """The worker wrote a malformed frame, so nothing more that it sends can be trusted."""

    def on_channel_closed(self) -> None:
        """The worker's end of the channel has closed, which usually means that it is dying."""

    def on_exit(self, ending: Ending) -> None:
        """Called once, last, and after every frame that the worker had finished writing."""


class Process(Protocol):
    """The host's handle on one worker. No method blocks, or raises because the worker is dead."""

    pid: int | None
    lag_s: float  # how long a round trip may take when all is well

    def send(self, data: bytes, tasks: int = 0) -> None:
        """Send whole frames, and let the worker claim this many more tasks."""

    def expect_reply(self) -> None:
        """Before a `send`: its reply should come within microseconds, and is worth polling for."""

    def send_buffer(self, shared_buffer: SharedBuffer) -> bool:
        """Send a shared buffer, before the frame that refers to it.

        If this returns False, the caller must put the contents in the frame instead.
        """

    def receive_buffer(self) -> SharedBuffer | None:
        """Take the shared buffer that a frame with an empty body refers to. None if it was lost."""

    def revoke(self) -> int | None:
        """Take back the tasks that the worker has not yet claimed, and return how many they are.

        None means that the count will come to `Watcher.on_revoked`, unless the exit comes first.
        """

    def usage(self) -> tuple[int, float] | None:
        """The worker's resident bytes and seconds of CPU, if they are known without asking it."""

    def poll(self) -> None:
        """Pass whatever has already arrived to the watcher, without waiting for the loop."""

    def interrupt(self, task_id: int) -> None:
        """Signal a one-task worker to interrupt this task, if it is still running it."""

    def request_stack(self) -> None:
        """Have the worker dump its stack. The dump comes to `Watcher.on_exit`."""

    def request_live_stacks(self) -> None:
        """Ask for a STACKS frame, if the worker's needs include `has_live_stacks`."""

    def kill(self) -> None: ...

    def kill_now(self) -> None:
        """Any thread: send the signal without the loop's help, if the worker is on this machine."""


class WorkerLauncher(Protocol):
    """Starts the workers of one run of a runtime."""

    async def start(self) -> None: ...

    def locate(self, file: str) -> str:
        """Translate the path of one of the host's files to where workers will find it."""

    def spawn(self, needs: WorkerNeeds, watcher: Watcher, slot: Hashable) -> Process:
        """Start a worker. A failure to start is reported to the watcher, as an exit.

        Workers with the same `slot` replace one another, so they may share resources.
        """

    async def close(self) -> None:
        """Release everything. This is called after every worker has exited."""

    def abandon(self) -> None:
        """Release everything at once, workers included. This is for when the loop has closed."""


class LauncherChoice(ABC):
    """What `create_runtime(launcher=...)` takes. It makes a launcher for each start."""

    @abstractmethod
    def _open(self, origin: Origin) -> WorkerLauncher: ...
