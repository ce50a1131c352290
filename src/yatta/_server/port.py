"""Opens the port that the members share, and the admin port."""

from __future__ import annotations

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from yatta._platform import balances_reused_ports
from yatta._server.config import ServeError

BACKLOG = 4096


class SharedPort:
    """Gives each slot a listening socket on the service's port.

    The supervisor keeps a slot's socket open while its member is replaced, because closing one
    SO_REUSEPORT socket resets every connection in its queue.
    """

    def __init__(self, host: str, number: int, scheme: str) -> None:
        self._scheme = scheme
        with _as_serve_error(f"{host!r}, port {number}"):
            # First bind without SO_REUSEPORT, which fails if the port is in use. With that option,
            # a second Yatta would silently share the port.
            with _listen_exclusively(host, number) as probe:
                self._family, self._address = probe.family, address_of(probe)
            self._first: socket.socket | None = self._listen()

    @property
    def url(self) -> str:
        return url_of(*self._address, self._scheme)

    def open(self, *, check_free: bool) -> socket.socket:
        """Return a listening socket for one slot.

        Pass `check_free` when no slot has a socket open. The port was then released, and another
        Yatta may have taken it, in which case this raises OSError.
        """
        if self._first is None:
            if check_free:
                _listen_exclusively(*self._address).close()
            return self._listen()
        if not balances_reused_ports():
            # Only Linux balances connections across SO_REUSEPORT sockets, so elsewhere every slot
            # accepts from the same socket.
            return self._first.dup()
        first, self._first = self._first, None
        return first

    def close(self) -> None:
        if self._first is not None:
            self._first.close()

    def _listen(self) -> socket.socket:
        return _create_listener(self._address, self._family, reuse_port=balances_reused_ports())


def open_admin_port(host: str, number: int) -> socket.socket:
    with _as_serve_error(f"{host!r}, admin port {number}"):
        return _listen_exclusively(host, number)


def address_of(listener: socket.socket) -> tuple[str, int]:
    """The host and port that a socket is bound to, without the extra fields of IPv6."""
    host, number, *_ = listener.getsockname()
    return host, number


def url_of(host: str, number: int, scheme: str = "http") -> str:
    return f"{scheme}://[{host}]:{number}" if ":" in host else f"{scheme}://{host}:{number}"


def _listen_exclusively(host: str, number: int) -> socket.socket:
    """Listen without SO_REUSEPORT, so that this fails if the port is in use."""
    (family, _, _, _, address), *_ = socket.getaddrinfo(
        host, number, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
    )
    ip, port, *_ = address
    return _create_listener((str(ip), int(port)), family, reuse_port=False)


def _create_listener(address: tuple[str, int], family: int, *, reuse_port: bool) -> socket.socket:
    # "::" means every address, but Python would leave out those of IPv4.
    dualstack = address[0] == "::" and socket.has_dualstack_ipv6()
    return socket.create_server(
        address, family=family, backlog=BACKLOG, reuse_port=reuse_port, dualstack_ipv6=dualstack
    )


@contextmanager
def _as_serve_error(where: str) -> Iterator[None]:
    """Turn a failure to listen into a one-line error that names the address."""
    try:
        yield
    except (OSError, UnicodeError) as error:
        in_use = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
        why = "the port is in use" if in_use else str(error)
        raise ServeError(f"Cannot listen on {where}: {why}.") from None
