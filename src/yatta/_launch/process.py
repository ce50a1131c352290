"""The life of one worker on this machine: its start, its signals and its exit."""

from __future__ import annotations

import errno
import os
import resource
import signal
from asyncio import AbstractEventLoop, TimerHandle
from collections.abc import Callable
from contextlib import ExitStack, suppress
from enum import Enum
from io import FileIO

from yatta._launch.channel import HostChannel
from yatta._launch.control_file import ControlFile
from yatta._launch.exclusive import has_live_member
from yatta._launch.interface import Ending, Watcher
from yatta._platform import open_pidfd, send_signal
from yatta._wire.frames import INTERRUPT_SIGNAL, STACK_SIGNAL
from yatta._wire.shared_buffers import SharedBuffer

# How long to wait for the exit status after the channel closes. The status is worth waiting for
# because it names the signal that killed the worker.
_STATUS_WAIT_S = 0.25
_KILL_WAIT_S = 0.5  # how long to wait for the exit status after SIGKILL


class ProcessState(Enum):
    """A process only moves down this list, and may skip any state but ENDED."""

    LIVE = "live"  # it has no pid until it has been forked
    KILLED = "killed"  # its exit status is awaited
    ENDED = "ended"  # its exit has been reported, though it or its group may still be dying
    GONE = "gone"  # nothing is left of its group


LIVE, KILLED, ENDED, GONE = ProcessState


class LocalProcess:
    """The `Process` for a local worker. It is made before the worker is forked."""

    lag_s = 0.0

    def __init__(self, loop: AbstractEventLoop, watcher: Watcher, max_body_bytes: int) -> None:
        self.pid: int | None = None
        self.used_mb: int | None = None  # set if it is killed for the memory that it holds
        # Called if the fork server does not report the exit in time after a kill. It is None while
        # the worker has no fork server.
        self.on_stuck: Callable[[], None] | None = None
        self._state = LIVE
        self._loop = loop
        self._watcher = watcher
        self._timer: TimerHandle | None = None
        self._pidfd: FileIO | None = None
        self._trouble: str | None = None
        with ExitStack() as owner:
            self._control_file = ControlFile(owner)
            self.channel = channel = HostChannel(
                loop, owner, self._control_file.file, watcher, max_body_bytes, self._await_status
            )
            self._owner = owner.pop_all()
        # These are bound, not wrapped, so that a task pays for no extra call.
        self.send, self.expect_reply = channel.send, channel.expect_reply
        self.send_buffer, self.receive_buffer = channel.send_buffer, channel.receive_buffer
        self.revoke, self.poll = channel.revoke, channel.poll
        self.request_live_stacks = channel.request_live_stacks

    @property
    def ended(self) -> bool:
        return self._state in (ENDED, GONE)

    # Called by the runtime, or by the Ray relay. `interface.Process` describes these.

    def usage(self) -> tuple[int, float] | None:
        try:
            import psutil  # imported late, because every worker imports this module
        except OSError:  # no descriptor is free
            return None

        with suppress(psutil.Error, OSError):
            if self.pid and not self.ended:
                process = psutil.Process(self.pid)
                resident_bytes, cpu = process.memory_info().rss, process.cpu_times()
                return resident_bytes, cpu.user + cpu.system
        return None

    def interrupt(self, task_id: int) -> None:
        if not self.ended and self._control_file.ask_to_interrupt(task_id):
            self.signal(INTERRUPT_SIGNAL)

    def request_stack(self) -> None:
        self.signal(STACK_SIGNAL)

    def kill(self) -> None:
        if self._state is LIVE:
            self._state = KILLED
            self.kill_now()
            self._set_timer(_KILL_WAIT_S, self._on_kill_timeout)

    def kill_now(self) -> None:
        # The worker itself is signalled too, because it may not have made its process group yet.
        if self.pid and not self.ended:
            send_signal(self.pid, signal.SIGKILL)
            send_signal(-self.pid, signal.SIGKILL)

    # Called by the fork server's client, and by the launcher.

    def signal(self, number: int) -> None:
        if self.pid and not self.ended:
            send_signal(self.pid, number)

    def allow_live_stacks(self) -> None:
        self.channel.allow_live_stacks(self._owner)

    def forked(self, pid: int | None) -> None:
        """Start reading from the new worker, or kill it if that was asked for meanwhile."""
        self.pid = pid
        if self._state is LIVE:
            self.channel.open()
        else:
            self.kill_now()

    def orphaned(self) -> None:
        """Watch the worker through a pidfd, because its fork server has died.

        The worker keeps running, but its exit status will never be known.
        """
        assert self.pid is not None
        self.on_stuck = None
        try:
            self._pidfd = self._owner.enter_context(open_pidfd(self.pid))
        except ProcessLookupError:
            self.end()
        except OSError:
            pass  # only the channel's closing will show the exit
        else:
            self._loop.add_reader(self._pidfd.fileno(), self.end)

    def end(self, status: int | None = None, trouble: str | None = None) -> None:
        """Deliver the worker's last frames, report its exit, and close every descriptor.

        `status` is the wait status. Without one the worker may still be alive, so it is killed.
        """
        if self.ended:
            return
        if status is None:
            self.kill_now()
        self.channel.drain()
        self.channel.close()
        self._state = ENDED
        if self._timer:
            self._timer.cancel()
        if self._pidfd:
            self._loop.remove_reader(self._pidfd.fileno())
        code = None if status is None else os.waitstatus_to_exitcode(status)
        code, number = (None, -code) if code and code < 0 else (code, None)
        stack, trouble = self._control_file.read_stacks(), trouble or self._trouble
        # The descriptors close last because the watcher calls `revoke`, which needs the ring.
        with self._owner:
            self._watcher.on_exit(Ending(code, number, stack, trouble, self.used_mb))

    def is_dying(self) -> bool:
        """Whether it has ended, and yet it or a process of its group is still there."""
        if self._state is ENDED and not (self.pid and has_live_member(self.pid)):
            self._state = GONE
        return self._state is ENDED

    def abandon(self) -> None:
        """Kill the worker and close every descriptor, without the loop or the watcher."""
        if not self.ended:
            self.kill_now()
            self._state = ENDED
            self._owner.close()

    def _await_status(self) -> None:
        if self._state is LIVE:
            self._set_timer(_STATUS_WAIT_S, self._on_status_timeout)

    def _on_status_timeout(self) -> None:
        """The channel has closed, but no exit status has followed."""
        if self.on_stuck is None:  # there is no fork server to send one
            self.end()
        else:
            self._trouble = "closed its channel to the host"
            self.kill()

    def _on_kill_timeout(self) -> None:
        """The worker was killed, but no exit status has followed. Count it as ended."""
        on_stuck = self.on_stuck
        self.end()
        if on_stuck:
            on_stuck()

    def _set_timer(self, seconds: float, action: Callable[[], None]) -> None:
        """Call `action` after a delay, in place of any action that was waiting."""
        if self._timer:
            self._timer.cancel()
        # The timer fires in two steps, so that events which arrived while the loop was blocked
        # are read before `action` concludes that none came.
        self._timer = self._loop.call_later(seconds, self._defer, action)

    def _defer(self, action: Callable[[], None]) -> None:
        self._timer = self._loop.call_later(0.005, action)


def not_started(error: Exception | str) -> str:
    """Describe a failure to start a worker, and name the limit if it ran into one."""
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ETOOMANYREFS):
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        error = (
            f"too many open files. The limit (RLIMIT_NOFILE) is {limit}, and each worker needs "
            "about six. Raise it with `ulimit -n` or systemd's LimitNOFILE, or use fewer workers"
        )
    elif isinstance(error, BlockingIOError):
        error = f"{error}. Check the limit on processes: `ulimit -u`, or systemd's TasksMax"
    return f"could not be started: {error}"


class FailedSpawn:
    """The `Process` for a worker that the host could not even set up. It only reports an exit."""

    pid: int | None = None
    lag_s = 0.0

    def __init__(self, loop: AbstractEventLoop, watcher: Watcher, error: Exception) -> None:
        loop.call_soon(watcher.on_exit, Ending(trouble=not_started(error)))

    def send(self, data: bytes, tasks: int = 0) -> None: ...
    def receive_buffer(self) -> SharedBuffer | None: ...
    def usage(self) -> tuple[int, float] | None: ...
    def poll(self) -> None: ...
    def expect_reply(self) -> None: ...
    def interrupt(self, task_id: int) -> None: ...
    def request_stack(self) -> None: ...
    def request_live_stacks(self) -> None: ...
    def kill(self) -> None: ...
    def kill_now(self) -> None: ...

    def send_buffer(self, shared_buffer: SharedBuffer) -> bool:
        return False

    def revoke(self) -> int:
        return 0
