"""The host's side of a fork server: the process that forks workers and reports their exits.

The host itself is never forked, because it has threads, locks and a signal wake-up descriptor.
_worker/fork_server.py is the other side.
"""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import subprocess
from array import array
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

from yatta._launch import pipes
from yatta._launch.interface import Origin
from yatta._launch.interpreter import Interpreter
from yatta._launch.process import LocalProcess, not_started
from yatta._platform import BOOTING_VARIABLE, NO_SIGPIPE, send_signal, set_memfd_safe
from yatta._threads import green
from yatta._wire.frames import FORK_SERVER_EVENT, FORKED
from yatta._wire.specs import Inheritance

_EXIT_HOOKS_S = 0.4  # what the workers' teardown leaves of a shutdown's five seconds
_REAP_WAIT_S = 0.25  # how long a shutdown waits for a killed fork server to exit


class ForkServerClient:
    """Starts a fork server, asks it for workers, and tells each `LocalProcess` its pid and exit.

    `on_change` is called after each batch of events, and when the fork server closes.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        interpreter: Interpreter,
        origin: Origin,
        inheritance: Inheritance,
        env: Mapping[str, str],
        on_change: Callable[[ForkServerClient], None],
    ) -> None:
        self._loop = loop
        self._on_change = on_change
        self._interpreter = interpreter
        self._has_preloaded = bool(origin.preload)
        self._events = b""  # received, and not yet parsed
        # The workers that wait to be forked. Only the first has been requested.
        self._pending: deque[LocalProcess] = deque()
        self._workers: dict[int, LocalProcess] = {}
        self.was_ever_ready = False  # whether it has forked at least one worker
        self.closed = False
        self._stop_timer: asyncio.TimerHandle | None = None
        self.reaped: asyncio.Future[None] = loop.create_future()
        with ExitStack() as owner:
            self._control, theirs = pipes.socket_pair(owner)
            with theirs, pipes.parent_death_pipe(owner) as parent_death_pipe:
                descriptors = theirs.fileno(), parent_death_pipe.fileno()
                command = interpreter.fork_server_command(descriptors, origin, inheritance)
                passed = *descriptors, *inheritance.descriptors
                self._popen = _start_process(command, passed, origin.cwd, env)
            self._owner = owner.pop_all()
        self._control.setblocking(False)
        loop.add_reader(self._control.fileno(), self._read_events)

    @property
    def unused(self) -> bool:
        return not (self._pending or self._workers)

    def fork(self, process: LocalProcess) -> None:
        """Queue a request to fork this worker."""
        process.on_stuck = self.close
        self._pending.append(process)
        if len(self._pending) == 1:
            self._request_next_fork()

    def stop(self) -> None:
        """Close the fork server, after a moment for its preloaded modules' exit hooks."""
        if self.closed or self._stop_timer:
            return
        if self._has_preloaded and self.was_ever_ready and self.unused:
            self._stop_timer = self._loop.call_later(_EXIT_HOOKS_S, self.close)
            with suppress(OSError):
                self._control.shutdown(socket.SHUT_WR)
        else:
            self.close()

    def close(self, why: str = "its template process was stuck") -> None:
        """Kill the fork server. Its workers keep running, and pending forks fail with `why`."""
        if self.closed:
            return
        self._loop.remove_reader(self._control.fileno())
        self._kill()
        self._reap(self._loop.time() + _REAP_WAIT_S)
        self._on_change(self)
        for process in self._workers.values():
            if not process.ended:
                process.orphaned()
        for process in self._pending:
            process.end(trouble=not_started(why))

    def abandon(self) -> None:
        """Kill the fork server and wait for it, without the event loop."""
        self._kill()
        self._popen.wait()

    def _kill(self) -> None:
        if not self.closed:
            self.closed = True
            if self._stop_timer:
                self._stop_timer.cancel()
            send_signal(-self._popen.pid, signal.SIGKILL)
            self._owner.close()

    def _reap(self, give_up_at: float) -> None:
        """Poll until the killed process has exited, and resolve `reaped`."""
        if self._popen.poll() is None:
            # After `give_up_at` it must be stuck in the kernel. Shutdown must not wait for that,
            # so `reaped` is resolved anyway, and the polling goes on more slowly.
            delay_s = 0.001 if self._loop.time() < give_up_at else 1.0
            self._loop.call_later(delay_s, self._reap, give_up_at)
            if delay_s < 1.0:
                return
        if not self.reaped.done():
            self.reaped.set_result(None)

    def _request_next_fork(self) -> None:
        """Request the next fork. They go one at a time, so that the socket always has room."""
        while self._pending and self._pending[0].ended:
            self._pending.popleft()
        if self._pending:
            channel = self._pending[0].channel
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", channel.descriptors)
            try:
                # `socket.send_fds` ignores its flags, and SIGPIPE may be fatal to the host.
                self._control.sendmsg([b"f"], [rights], NO_SIGPIPE)
            except ConnectionError:
                self._loop.call_soon(self._on_death)
            except OSError as error:
                self._loop.call_soon(self._on_forked, -(error.errno or 1))
            else:
                channel.handed_over()

    def _read_events(self) -> None:
        try:
            data = self._control.recv(4096)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._on_death()
            return
        self._events += data
        while len(self._events) >= FORK_SERVER_EVENT.size and not self.closed:
            kind, pid, status = FORK_SERVER_EVENT.unpack_from(self._events)
            self._events = self._events[FORK_SERVER_EVENT.size :]
            if kind == FORKED:
                set_memfd_safe(bool(status))
                self._on_forked(pid)
            else:
                self._workers.pop(pid).end(status)
        self._on_change(self)

    def _on_death(self) -> None:
        why = "its template process died; its standard error may say why"
        if not self.was_ever_ready:
            why += (
                f". It ran {self._interpreter.path}, which multiprocessing.set_executable changes"
            )
        self.close(why)

    def _on_forked(self, pid: int) -> None:
        """Handle the answer to the oldest request. A negative `pid` is minus an errno."""
        if self.closed:
            return
        process = self._pending.popleft()
        self._request_next_fork()
        if pid < 0:
            process.end(trouble=not_started(OSError(-pid, os.strerror(-pid))))
        else:
            self.was_ever_ready = True
            self._workers[pid] = process
            process.forked(pid)


def _start_process(
    command: list[str], descriptors: tuple[int, ...], cwd: str, env: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    popen: type[subprocess.Popen[bytes]] = green.unpatched_subprocess().Popen
    # If the host closed a standard stream, its number may now belong to a file that is private.
    stdout, stderr = (None if os.get_inheritable(each) else subprocess.DEVNULL for each in (1, 2))
    # The child inherits this mask, and clears it once it has set itself to ignore these signals.
    # Otherwise a SIGTERM sent to the whole service could kill it while it boots.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    try:
        return popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=descriptors,
            cwd=cwd,
            env={**env, BOOTING_VARIABLE: "1"},
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
