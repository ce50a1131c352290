"""Asks the kernel how much has crossed a TCP connection.

A transport's own buffer does not show this. The kernel's queue behind it can hold megabytes, so a
client may read for minutes before that buffer moves, and TLS hides a second buffer in between.
"""

from __future__ import annotations

import asyncio
import socket
import struct
from contextlib import suppress

from yatta._platform import queued_bytes, tcp_totals


def unsent_bytes(transport: asyncio.Transport) -> int:
    """How much was written that the client has not taken yet, or a lower bound of it."""
    if (client := transport.get_extra_info("socket")) is None:
        return 0
    return queued_bytes(client) + transport.get_write_buffer_size()


def totals(transport: asyncio.Transport) -> tuple[int, int] | None:
    """The bytes that the client has taken and sent so far, or None if the system does not say."""
    client = transport.get_extra_info("socket")
    return None if client is None else tcp_totals(client)


def reset(transport: asyncio.Transport) -> None:
    """Close at once, and discard what is unsent, which the kernel would otherwise keep."""
    if (client := transport.get_extra_info("socket")) is not None:
        with suppress(OSError, ValueError):
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()
