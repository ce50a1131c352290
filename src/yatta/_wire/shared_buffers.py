"""Large values, which cross in an anonymous file instead of through a pipe.

The sender copies each buffer once, which is also what cuts it off from later changes. The
receiver maps the file, copy-on-write, and its arrays live in that mapping. The kernel frees the
memory when the last descriptor and mapping have gone, whoever dies.

Layout: the pickle, each buffer (aligned), a table of where they are, and the table's offset.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import pickle
import socket
import sys
from array import array
from contextlib import suppress
from io import BufferedWriter
from typing import Any

from yatta._platform import anonymous_file, last_error, libc

LARGE_BYTES = 1 << 18
MOST_OPEN = 128  # each takes a descriptor; past this, a parcel goes through the pipe after all

_ALIGNMENT = 64
_MAP_FIXED = 0x10  # the same on Linux and macOS
_TAG = b"parcel.."  # which no pickle starts with

_map = libc.mmap
_map.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_map.restype = ctypes.c_void_p

_open: set[int] = set()


class TooLargeError(Exception):
    """Its argument is the size that the value had reached."""


class SharedBuffer:
    """Owns the descriptor of a packed value."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        _open.add(descriptor)

    def __del__(self, close: Any = os.close, forget: Any = _open.discard) -> None:
        forget(self.descriptor)  # by default arguments, which outlive this module's globals
        close(self.descriptor)

    def __len__(self) -> int:
        return os.fstat(self.descriptor).st_size

    def __bytes__(self) -> bytes:
        return self.map()[:]

    def map(self) -> mmap.mmap:
        # Over an anonymous mapping, because `mmap` would hold a descriptor for the array's life.
        size = len(self)
        area = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(area))
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        if _map(address, size, access, flags, self.descriptor, 0) != address:
            raise last_error()
        return area

    def send(self, descriptor_socket: socket.socket) -> bool:
        """Says whether it went. If not, `bytes(parcel)` can go through the pipe."""
        with suppress(OSError):
            flags = socket.MSG_DONTWAIT | getattr(socket, "MSG_NOSIGNAL", 0)
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [self.descriptor])
            return descriptor_socket.sendmsg([b"p"], [rights], flags) == 1
        return False


def receive(descriptor_socket: socket.socket) -> SharedBuffer | None:
    """The next parcel, which was sent before its frame. None if no descriptor was free for it."""
    with suppress(OSError):
        for descriptor in socket.recv_fds(descriptor_socket, 1, 1)[1]:
            os.set_inheritable(descriptor, False)
            return SharedBuffer(descriptor)
    return None


def pack(value: Any, max_bytes: int) -> SharedBuffer | bytes:
    pieces, buffers = _Pieces(), list[pickle.PickleBuffer]()
    _Pickler(pieces, 5, buffer_callback=buffers.append).dump(value)
    views = [buffer.raw() for buffer in buffers]
    size = sum(map(len, (*pieces, *views)))
    if size > max_bytes:  # nothing large has been copied yet
        raise TooLargeError(size)
    return _store([pieces, *([view] for view in views)])


def wrap(pickled: bytes) -> SharedBuffer | bytes:
    return _store([[pickled]])


def unpack(packed: SharedBuffer | bytes | None) -> Any:
    if packed is None:
        raise OSError("too many open files")
    view = memoryview(packed.map() if isinstance(packed, SharedBuffer) else bytearray(packed))
    table = view[int.from_bytes(view[-8:], "little") : -8].cast("Q")
    data, *buffers = (view[start:end] for start, end in zip(table[::2], table[1::2], strict=True))
    return pickle.loads(data, buffers=buffers)


def _store(sections: list[list[Any]]) -> SharedBuffer | bytes:
    pieces, table, size = [_TAG], array("Q"), len(_TAG)
    for section in sections:
        padding = bytes(-size % _ALIGNMENT)
        start = size + len(padding)
        size = start + sum(map(len, section))
        pieces += [padding, *section]
        table.extend((start, size))
    pieces += [table.tobytes(), size.to_bytes(8, "little")]
    if size >= LARGE_BYTES and len(_open) < MOST_OPEN:
        with suppress(OSError), anonymous_file("shared_buffer") as raw, BufferedWriter(raw) as file:
            file.writelines(pieces)
            file.flush()
            return SharedBuffer(os.dup(file.fileno()))
    return b"".join(pieces)


class _Pieces(list[Any]):
    """A file that keeps what it is given. Pickle hands it a large `bytes` without a copy."""

    write = list.append


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        numpy = sys.modules.get("numpy")
        if numpy and type(value) is numpy.ndarray and not value.flags.writeable:
            return value.copy("K").__reduce_ex__(5)  # or pickle would keep it read-only
        return NotImplemented
