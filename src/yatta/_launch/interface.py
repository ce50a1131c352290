"""What it takes to run workers somewhere."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from yatta._wire.frames import Frame
from yatta._wire.parcels import Parcel


@dataclass(frozen=True)
class Origin:
    """What every worker takes from its host, as it was at the start."""

    cwd: str
    path: tuple[str, ...]
    preload: tuple[str, ...]


class Watcher(Protocol):
    """Hears from one worker, on the loop, and never from inside `spawn`, `send` or `kill`."""

    def on_frames(self, frames: list[Frame]) -> None: ...
    def on_garbage(self, what: str) -> None: ...
    def on_channel_closed(self) -> None: ...

    def on_exit(
        self, code: int | None, signal: int | None, stack: str | None, trouble: str | None
    ) -> None:
        """Comes once, last, and after every frame that the worker had finished writing."""


class Process(Protocol):
    """One worker. Nothing here blocks, or raises because the worker is dead."""

    pid: int | None

    def send(self, frame: bytes, tasks: int = 0) -> None:
        """Send a frame, and let the worker claim this many more tasks."""

    def send_parcel(self, parcel: Parcel) -> bool:
        """Send it ahead of the frame that refers to it. False means: put it in the frame."""

    def receive_parcel(self) -> Parcel | None: ...

    def recall(self) -> int:
        """Withdraw the claims that the worker has not yet made, and count them."""

    def poll(self) -> None:
        """Deliver now whatever has already arrived."""

    def interrupt(self, task_id: int) -> None: ...
    def request_stack(self) -> None: ...
    def kill(self) -> None: ...


class Launcher(Protocol):
    def spawn(self, env: Mapping[str, str], watcher: Watcher) -> Process: ...

    async def close(self) -> None:
        """Release everything. Every worker has exited."""

    def abandon(self) -> None:
        """Release everything at once, workers included, without the loop, which has closed."""
