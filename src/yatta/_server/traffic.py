"""Asks the kernel how much has crossed a TCP connection.

A transport's own buffer does not show this. The kernel's queue behind it can hold megabytes, so a
client may read for minutes before that buffer moves, and TLS hides a second buffer in between.
"""

from __future__ import annotations

import asyncio
import fcntl
import socket
import struct
import sys
import termios
from contextlib import suppress

from yatta._platform import has_linux_extras

_SO_NWRITE = 0x1024  # on macOS
# `tcpi_bytes_acked` and `tcpi_bytes_received`, in Linux's `struct tcp_info`.
_TCP_INFO = 11
_TOTALS = struct.Struct("120xQQ")


def unsent_bytes(transport: asyncio.Transport) -> int:
    """How much was written that the client has not taken yet, or a lower bound of it."""
    if (client := transport.get_extra_info("socket")) is None:
        return 0
    try:
        if sys.platform == "darwin":
            queued = client.getsockopt(socket.SOL_SOCKET, _SO_NWRITE)
        else:
            (queued,) = struct.unpack("i", fcntl.ioctl(client, termios.TIOCOUTQ, bytes(4)))
    except (OSError, ValueError):  # the system cannot say, or the socket has just closed
        queued = 0
    return int(queued) + transport.get_write_buffer_size()


def totals(transport: asyncio.Transport) -> tuple[int, int] | None:
    """The bytes that the client has taken and sent so far, or None if the system does not say."""
    if has_linux_extras() and (client := transport.get_extra_info("socket")) is not None:
        with suppress(OSError, ValueError, struct.error):
            taken, sent = _TOTALS.unpack(
                client.getsockopt(socket.IPPROTO_TCP, _TCP_INFO, _TOTALS.size)
            )
            if sent:  # a sandbox that imitates Linux may leave both at zero
                return taken, sent
    return None


def reset(transport: asyncio.Transport) -> None:
    """Close at once, and discard what is unsent, which the kernel would otherwise keep."""
    if (client := transport.get_extra_info("socket")) is not None:
        with suppress(OSError, ValueError):
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()
