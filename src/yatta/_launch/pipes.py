"""The pipes between a host and the processes that it starts."""

from __future__ import annotations

import _socket
import os
import socket
from asyncio import AbstractEventLoop
from collections import deque
from contextlib import ExitStack
from io import FileIO
from weakref import WeakSet

from yatta._threads import green

_parent_death_pipes: WeakSet[FileIO] = WeakSet()


def pipe(owner: ExitStack) -> tuple[FileIO, FileIO]:
    """Make a pipe that `owner` will close. Return its reading end and its writing end."""
    read, write = os.pipe()
    return owner.enter_context(FileIO(read, "r")), owner.enter_context(FileIO(write, "w"))


def socket_pair(owner: ExitStack) -> tuple[socket.socket, socket.socket]:
    """Make two connected sockets that `owner` will close. They are never gevent's."""
    plain = green.unpatched(socket).socket
    one, other = (owner.enter_context(plain(fileno=raw.detach())) for raw in _socket.socketpair())
    return one, other


def parent_death_pipe(owner: ExitStack) -> FileIO:
    """Make a pipe on which nothing is ever written, and return the end to give to a child.

    The child is killed when our end closes: when `owner` closes it, or when the host dies.
    _worker/parent_death.py is the child's side.
    """
    theirs, ours = pipe(owner)
    _parent_death_pipes.add(ours)
    return theirs


def has_open_parent_death_pipe() -> bool:
    return any(not each.closed for each in list(_parent_death_pipes))


def _close_parent_death_pipes() -> None:
    # A fork of the host inherits the host's ends of these pipes. If it kept them open, the workers
    # would outlive the host.
    for each in list(_parent_death_pipes):
        each.close()


os.register_at_fork(after_in_child=_close_parent_death_pipes)


class PipeWriter:
    """Writes to a pipe without blocking the loop. What does not fit waits in a backlog."""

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
        """Drop the backlog, and stop watching the pipe."""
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
