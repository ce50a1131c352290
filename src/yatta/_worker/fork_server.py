"""The fork server: a clean, single-threaded process that forks workers and reports their exits.

A request from the host is one byte, with the new worker's descriptors attached. The server sends
back `FORK_SERVER_EVENT`s, and exits when the requests end. _launch/fork_server.py is the host's
side.
"""

from __future__ import annotations

import ast
import errno
import gc
import importlib
import os
import selectors
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from yatta import _platform, _task_context
from yatta._wire.frames import EXITED, FORK_SERVER_EVENT, FORKED
from yatta._wire.specs import Inheritance
from yatta._worker import exiting, identity, initializer, parent_death
from yatta._worker import main as worker_main

_MAX_DESCRIPTORS = 8


class ForkServer:
    """Waits for two things: a request on the control socket, and SIGCHLD from a worker."""

    def __init__(self, control: int, parent_death_fd: int) -> None:
        self._control = socket.socket(fileno=control)
        self._parent_death_pipe = parent_death_fd
        self._workers: set[int] = set()
        self._wakeups, self._waker = socket.socketpair()
        self._memfd_is_safe = False

    def serve(self, preload: list[str], inheritance: Inheritance) -> NoReturn:
        """Import the `preload` modules, then fork and reap workers until the host has gone."""
        parent_death.ignore_stop_signals()
        parent_death.die_with_host(self._parent_death_pipe)
        _platform.adopt_orphans()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit statuses are lost
        self._memfd_is_safe = _platform.is_safe(_platform.memfd)
        _platform.set_memfd_safe(self._memfd_is_safe)
        _task_context.is_fork_server = True
        for descriptor in inheritance.descriptors:
            os.set_inheritable(descriptor, False)
        if inheritance.resource_tracker is not None:
            identity.share_resource_tracker(inheritance.resource_tracker)
        if preload:
            with exiting.preloading():
                for name in preload:
                    with suppress(BaseException):  # each worker tries again, and reports it
                        importlib.import_module(name)
        if inheritance.initializer is not None:
            initializer.load_plain_data(inheritance.initializer)
        parent_death.ignore_stop_signals()  # again: an import may have set handlers of its own
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # Hide what exists so far from the garbage collector. Otherwise a collection in a worker
        # would write to every page that it shares with this process, and so copy them all.
        gc.freeze()

        selector = selectors.PollSelector()
        selector.register(self._control, selectors.EVENT_READ)
        selector.register(self._wakeups, selectors.EVENT_READ)
        with suppress(ConnectionError):
            while True:
                for key, _ in selector.select():
                    if key.fileobj is self._control:
                        self._fork()
                    else:
                        self._wakeups.recv(4096)
                        self._reap()
        exiting.exit_fork_server()

    def _fork(self) -> None:
        request, descriptors, flags, _ = socket.recv_fds(self._control, 1, _MAX_DESCRIPTORS)
        if not request:
            raise ConnectionResetError
        try:
            # The kernel drops the descriptors for which this process has no room.
            is_short = flags & socket.MSG_CTRUNC
            pid = -errno.EMFILE if is_short else identity.fork_with_resource_tracker()
        except OSError as error:
            pid = -(error.errno or 1)
        if pid == 0:
            self._become_worker(descriptors)
        if pid > 0:
            self._workers.add(pid)
        for descriptor in descriptors:
            os.close(descriptor)
        self._control.sendall(FORK_SERVER_EVENT.pack(FORKED, pid, self._memfd_is_safe))

    def _become_worker(self, descriptors: list[int]) -> NoReturn:
        """In the forked child: drop what belongs to the fork server, and run the worker."""
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for each in (self._control, self._wakeups, self._waker):
                each.close()
            os.close(self._parent_death_pipe)
            worker_main.run_worker(descriptors)
        except BrokenPipeError:
            pass  # the host has gone
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        """Reap every child that has exited. For a worker, kill its group and tell the host."""
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                if pid in self._workers:
                    self._workers.remove(pid)
                    _platform.send_signal(-pid, signal.SIGKILL)
                    self._control.sendall(FORK_SERVER_EVENT.pack(EXITED, pid, status))


def main(control: int, parent_death_fd: int, preload: str, inherited: str) -> NoReturn:
    """The entry point that the host's command line calls."""
    del sys.argv[1:]
    os.environ.pop(_platform.BOOTING_VARIABLE, None)
    ForkServer(control, parent_death_fd).serve(
        preload.split(), Inheritance(*ast.literal_eval(inherited))
    )
