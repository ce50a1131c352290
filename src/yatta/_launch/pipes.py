"""The descriptors that join a host to a process of its own."""

from __future__ import annotations

import os
from asyncio import AbstractEventLoop
from collections import deque
from contextlib import ExitStack
from io import FileIO
from weakref import WeakSet

_parent_death_pipes: WeakSet[FileIO] = WeakSet()


def pipe(owner: ExitStack) -> tuple[FileIO, FileIO]:
    read, write = os.pipe()
    return owner.enter_context(FileIO(read, "r")), owner.enter_context(FileIO(write, "w"))


def parent_death_pipe(owner: ExitStack) -> FileIO:
    """The end to give to a process. It dies when `owner` closes, or when the host does."""
    theirs, ours = pipe(owner)
    _parent_death_pipes.add(ours)
    return theirs


def _close_parent_death_pipes() -> None:
    # A fork of the host must not keep the host's workers alive.
    for each in list(_parent_death_pipes):
        each.close()


os.register_at_fork(after_in_child=_close_parent_death_pipes)


class Writer:
    """Writes to a pipe without ever blocking the loop."""

    def __init__(self, loop: AbstractEventLoop, pipe: FileIO) -> None:
        os.set_blocking(pipe.fileno(), False)
        self._loop = loop
        self._pipe = pipe
        self._backlog: deque[memoryview] = deque()

    def write(self, data: bytes) -> None:
        written = 0 if self._backlog else self._pipe.write(data) or 0
        if written < len(data):
            if not self._backlog:
                self._loop.add_writer(self._pipe.fileno(), self._flush)
            self._backlog.append(memoryview(data)[written:])

    def stop(self) -> None:
        if self._backlog:
            self._backlog.clear()
            self._loop.remove_writer(self._pipe.fileno())

    def _flush(self) -> None:
        backlog = self._backlog
        while backlog:
            written = self._pipe.write(backlog[0]) or 0
            if written < len(backlog[0]):
                backlog[0] = backlog[0][written:]
                return
            backlog.popleft()
        self._loop.remove_writer(self._pipe.fileno())
