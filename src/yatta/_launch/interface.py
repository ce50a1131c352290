"""What it takes to run workers somewhere."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

from yatta._wire.frames import Frame
from yatta._wire.shared_buffers import SharedBuffer
from yatta._wire.specs import WorkerNeeds


@dataclass(frozen=True)
class Origin:
    """What every worker takes from its host, as it was at the start."""

    cwd: str
    path: tuple[str, ...]
    preload: tuple[str, ...]
    max_body_bytes: int


class Watcher(Protocol):
    """Hears from one worker, on the loop, and never from inside `spawn`, `send` or `kill`."""

    def on_frames(self, frames: list[Frame]) -> None: ...
    def on_revoked(self, count: int) -> None: ...
    def on_garbage(self, what: str) -> None: ...
    def on_channel_closed(self) -> None: ...

    def on_exit(
        self, code: int | None, signal: int | None, stack: str | None, trouble: str | None
    ) -> None:
        """Comes once, last, and after every frame that the worker had finished writing."""


class Process(Protocol):
    """One worker. Nothing here blocks, or raises because the worker is dead."""

    pid: int | None
    lag_s: float  # how long a round trip may take when all is well

    def send(self, frame: bytes, tasks: int = 0) -> None:
        """Send a frame, and let the worker claim this many more tasks."""

    def send_buffer(self, shared_buffer: SharedBuffer) -> bool:
        """Send it ahead of the frame that refers to it. False means: put it in the frame."""

    def receive_buffer(self) -> SharedBuffer | None: ...

    def revoke(self) -> int | None:
        """Withdraw the claims that the worker has not yet made, and count them.

        None means that the count will come to `on_recalled`, unless the exit comes first.
        """

    def usage(self) -> tuple[int, float] | None:
        """Its resident bytes and seconds of CPU, if they are known without asking it."""

    def poll(self) -> None:
        """Deliver now whatever has already arrived."""

    def interrupt(self, task_id: int) -> None: ...
    def request_stack(self) -> None: ...
    def kill(self) -> None: ...


class WorkerLauncher(Protocol):
    async def start(self) -> None: ...

    def locate(self, file: str) -> str:
        """Where workers will find this file of the host's."""

    def spawn(self, needs: WorkerNeeds, watcher: Watcher, slot: Hashable) -> Process:
        """The workers of one slot follow each other, and may share what they need."""

    async def close(self) -> None:
        """Release everything. Every worker has exited."""

    def abandon(self) -> None:
        """Release everything at once, workers included, without the loop, which has closed."""


class LauncherChoice(ABC):
    """What `create_runtime(launcher=...)` takes. It makes a launcher for each start."""

    @abstractmethod
    def _open(self, origin: Origin) -> WorkerLauncher: ...
