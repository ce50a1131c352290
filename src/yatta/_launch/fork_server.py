"""The host's side of a template: the process that forks workers and reports their exits.

The host itself is never forked: it has threads, locks and a signal wake-up descriptor.
"""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

from yatta._launch import pipes
from yatta._launch.interface import Origin
from yatta._launch.process import LocalProcess
from yatta._wire.frames import FORK_SERVER_EVENT, FORKED

_BOOT = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from yatta._worker.fork_server import main; main(*map(int, sys.argv[1:3]), sys.argv[3])"
)
_REAP_WAIT_S = 0.25


class ForkServerClient:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        origin: Origin,
        env: Mapping[str, str],
        on_change: Callable[[ForkServerClient], None],
    ) -> None:
        self._loop = loop
        self._on_change = on_change
        self._events = b""
        self._unborn: deque[LocalProcess] = deque()  # the first has been asked for
        self._workers: dict[int, LocalProcess] = {}
        self.was_ever_ready = False  # it has forked a worker
        self.closed = False
        self.reaped: asyncio.Future[None] = loop.create_future()
        with ExitStack() as owner:
            self._control, theirs = map(owner.enter_context, socket.socketpair())
            with theirs, pipes.parent_death_pipe(owner) as parent_death_pipe:
                self._popen = _start(theirs.fileno(), parent_death_pipe.fileno(), origin, env)
            self._owner = owner.pop_all()
        self._control.setblocking(False)
        loop.add_reader(self._control.fileno(), self._read)

    @property
    def unused(self) -> bool:
        return not (self._unborn or self._workers)

    def fork(self, process: LocalProcess) -> None:
        process.on_stuck = self.close
        self._unborn.append(process)
        if len(self._unborn) == 1:
            self._ask()

    def close(self, why: str = "its template process was stuck") -> None:
        """Kill the template. The workers that it has forked live on."""
        if self.closed:
            return
        self._loop.remove_reader(self._control.fileno())
        self._kill()
        self._reap(self._loop.time() + _REAP_WAIT_S)
        self._on_change(self)
        for process in self._workers.values():
            if not process.ended:
                process.orphaned()
        for process in self._unborn:
            process.end(trouble=f"could not be started: {why}")

    def abandon(self) -> None:
        self._kill()
        self._popen.wait()

    def _kill(self) -> None:
        if not self.closed:
            self.closed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._popen.pid, signal.SIGKILL)
            self._owner.close()

    def _reap(self, give_up_at: float) -> None:
        if self._popen.poll() is None:
            # Past the limit it is stuck in the kernel, and shutdown must not wait for that.
            delay_s = 0.001 if self._loop.time() < give_up_at else 1.0
            self._loop.call_later(delay_s, self._reap, give_up_at)
            if delay_s < 1.0:
                return
        if not self.reaped.done():
            self.reaped.set_result(None)

    def _ask(self) -> None:
        # One request at a time, so that the socket always has room.
        while self._unborn and self._unborn[0].ended:
            self._unborn.popleft()
        if self._unborn:
            try:
                socket.send_fds(self._control, [b"f"], self._unborn[0].descriptors, _NO_SIGPIPE)
            except OSError as error:
                self._loop.call_soon(self.close, f"its template process is gone ({error})")
            else:
                self._unborn[0].handed_over()

    def _read(self) -> None:
        try:
            data = self._control.recv(4096)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close("its template process died; its standard error may say why")
            return
        self._events += data
        while len(self._events) >= FORK_SERVER_EVENT.size and not self.closed:
            kind, pid, status = FORK_SERVER_EVENT.unpack_from(self._events)
            self._events = self._events[FORK_SERVER_EVENT.size :]
            if kind == FORKED:
                self._forked(pid)
            else:
                self._workers.pop(pid).end(status)
        self._on_change(self)

    def _forked(self, pid: int) -> None:
        process = self._unborn.popleft()
        self._ask()
        if pid < 0:
            process.end(trouble=f"could not be started: {os.strerror(-pid)}")
        else:
            self.was_ever_ready = True
            self._workers[pid] = process
            process.forked(pid)


_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


def _start(
    control: int, parent_death_pipe: int, origin: Origin, env: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # Unbuffered, so that a worker that is killed has lost no output.
    command = [sys.executable, *flags, "-u", "-c", _BOOT, str(control), str(parent_death_pipe)]
    command += [" ".join(origin.preload), *origin.path]
    # It inherits the mask, so a SIGTERM to the whole service cannot catch it before its shield.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    try:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            pass_fds=(control, parent_death_pipe),
            cwd=origin.cwd,
            env=env,
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
