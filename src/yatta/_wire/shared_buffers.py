"""Shared buffers: large values that are passed in an anonymous file instead of through a ring.

The sender copies each buffer into the file once, which also isolates it from later changes, and
sends the file's descriptor over the descriptor socket. The receiver maps the file copy-on-write,
and its arrays use that mapping directly. The kernel frees the memory when the last descriptor and
mapping have gone, so nothing leaks if either process dies. spare_files.py reuses the files.

Layout: a tag, the pickle, each out-of-band buffer (aligned), a table of their start and end
offsets, and the table's own offset.
"""

from __future__ import annotations

import mmap
import os
import pickle
import socket
from array import array
from contextlib import suppress
from typing import Any

from yatta._platform import NO_SIGPIPE, map_privately
from yatta._wire import spare_files

LARGE_BYTES = 1 << 18  # a value of this size or more goes in a shared buffer
# Each shared buffer takes a descriptor. While this many are open, large values use the ring.
MAX_OPEN = 128

_ALIGNMENT = 64
_TAG = b"buffers."  # no pickle starts with this, so `values.unpack` can tell the two apart

_open_descriptors: set[int] = set()


class TooLargeError(Exception):
    """A value is over the size limit. The argument is the size that it had reached."""


class SharedBuffer:
    """Owns the descriptor of a file that holds a packed value, and closes it when freed."""

    def __init__(self, descriptor: int, *, is_counted: bool = True) -> None:
        self.descriptor = descriptor
        if is_counted:  # towards MAX_OPEN
            _open_descriptors.add(descriptor)

    def __del__(self, close: Any = os.close, forget: Any = _open_descriptors.discard) -> None:
        # These are default arguments because at exit the module's globals may be gone already.
        forget(self.descriptor)
        close(self.descriptor)

    def __len__(self) -> int:
        return os.fstat(self.descriptor).st_size

    def __bytes__(self) -> bytes:
        return self.map()[:]

    def map(self) -> mmap.mmap:
        """Map the file into memory, copy-on-write."""
        return map_privately(self.descriptor, len(self))

    def send(self, descriptor_socket: socket.socket) -> bool:
        """Send the descriptor. If this returns False, send `bytes(self)` through the ring."""
        with suppress(OSError):
            flags = socket.MSG_DONTWAIT | NO_SIGPIPE
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [self.descriptor])
            return descriptor_socket.sendmsg([b"p"], [rights], flags) == 1
        return False


def receive(descriptor_socket: socket.socket) -> SharedBuffer | None:
    """Take the next shared buffer, which was sent before the frame that refers to it.

    Return None if this process had no free descriptor for it.
    """
    with suppress(OSError):
        _, descriptors, _, _ = socket.recv_fds(descriptor_socket, 1, 1)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            return SharedBuffer(descriptor)
    return None


def store(
    pieces: list[Any], buffers: list[pickle.PickleBuffer], max_bytes: int
) -> SharedBuffer | bytes:
    """Store the pieces of a pickle, and the buffers that were left out of it."""
    pieces = [each.raw() if type(each) is pickle.PickleBuffer else each for each in pieces]
    views = [buffer.raw() for buffer in buffers]
    size = sum(map(len, (*pieces, *views)))
    if size > max_bytes:  # checked here, before anything large has been copied
        raise TooLargeError(size)
    if size < LARGE_BYTES:
        return b"".join(pieces)
    layout = lay_out([pieces, *([view] for view in views)])
    return write_file(layout) or b"".join(layout)


def sections_of(packed: SharedBuffer | bytes | None) -> list[memoryview]:
    """The pickle and the buffers in a shared buffer or its contents. None is one that was lost."""
    if packed is None:
        raise OSError("too many open files")
    memory = packed.map() if isinstance(packed, SharedBuffer) else bytearray(packed)
    return sections_in(memoryview(memory))


def sections_in(view: memoryview) -> list[memoryview]:
    table = view[int.from_bytes(view[-8:], "little") : -8].cast("Q")
    return [view[start:end] for start, end in zip(table[::2], table[1::2], strict=True)]


def lay_out(sections: list[list[Any]]) -> list[Any]:
    """The pieces to write, in order, for these sections. Nothing is copied."""
    pieces, table, size = [_TAG], array("Q"), len(_TAG)
    for section in sections:
        padding = bytes(-size % _ALIGNMENT)
        start = size + len(padding)
        size = start + sum(map(len, section))
        pieces += [padding, *section]
        table.extend((start, size))
    return [*pieces, table.tobytes(), size.to_bytes(8, "little")]


def write_file(pieces: list[Any]) -> SharedBuffer | None:
    """None means that there is no room for it, or no descriptor."""
    if len(_open_descriptors) < MAX_OPEN:
        with suppress(OSError):
            return SharedBuffer(spare_files.write(pieces))
    return None
