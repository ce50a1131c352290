"""The port that the members share, and the supervisor's own."""

from __future__ import annotations

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from yatta._platform import has_linux_extras
from yatta._server.plan import ServeError

BACKLOG = 4096


class SharedPort:
    """Gives each slot a listening socket. The supervisor keeps it open from member to member,
    because closing one SO_REUSEPORT socket resets every connection in its queue.
    """

    def __init__(self, host: str, number: int) -> None:
        with _explained(f"{host!r}, port {number}"):
            # Without SO_REUSEPORT first: with it, a second Yatta would silently share the port.
            with _listen_alone(host, number) as probe:
                self._family, self._address = probe.family, probe.getsockname()[:2]
            self._first: socket.socket | None = self._listen()

    @property
    def url(self) -> str:
        return url_of(*self._address)

    def open(self, *, afresh: bool) -> socket.socket:
        if self._first is None:
            if afresh:  # we let go of the port, and another Yatta may have it now
                _listen_alone(*self._address).close()
            return self._listen()
        if not has_linux_extras():
            return self._first.dup()  # elsewhere SO_REUSEPORT does not balance, so share one queue
        first, self._first = self._first, None
        return first

    def close(self) -> None:
        if self._first is not None:
            self._first.close()

    def _listen(self) -> socket.socket:
        return socket.create_server(
            self._address, family=self._family, backlog=BACKLOG, reuse_port=has_linux_extras()
        )


def open_admin_port(host: str, number: int) -> socket.socket:
    with _explained(f"{host!r}, admin port {number}"):
        return _listen_alone(host, number)


def url_of(host: str, number: int) -> str:
    return f"http://[{host}]:{number}" if ":" in host else f"http://{host}:{number}"


def _listen_alone(host: str, number: int) -> socket.socket:
    family, _, _, _, address = socket.getaddrinfo(
        host, number, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
    )[0]
    return socket.create_server(address[:2], family=family)


@contextmanager
def _explained(where: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        in_use = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
        why = "the port is in use" if in_use else str(error)
        raise ServeError(f"Cannot listen on {where}: {why}.") from None
