"""The pipes between a host and the processes that it starts."""

from __future__ import annotations

import _socket
import os
import socket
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
