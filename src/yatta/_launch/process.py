"""The host's side of one worker on this machine."""

from __future__ import annotations

import errno
import os
import resource
import signal
from asyncio import AbstractEventLoop, TimerHandle
from collections.abc import Callable
from contextlib import ExitStack, suppress
from io import FileIO
from time import monotonic

from yatta._launch import pipes
from yatta._launch.exclusive import has_live_member
from yatta._launch.interface import Watcher
from yatta._launch.journal import JournalReader
from yatta._launch.stacks import StackRequester
from yatta._platform import anonymous_file, open_pidfd
from yatta._polling import BusyPoll
from yatta._wire import journal, shared_buffers, stacks
from yatta._wire.frames import (
    INTERRUPT_SIGNAL,
    INTERRUPT_TARGET,
    STACK_SIGNAL,
    STACK_THREAD,
    Decoder,
    Frame,
)
from yatta._wire.shared_buffers import SharedBuffer

_READ_BYTES = 1 << 16
# How long to wait for the exit status after the reply pipe closes. The status is worth waiting for
# because it names the signal that killed the worker.
_STATUS_WAIT_S = 0.25
_KILL_WAIT_S = 0.5  # how long to wait for the exit status after SIGKILL
_MAX_STACK_BYTES = 1 << 15
_HEADER_BYTES = INTERRUPT_TARGET.size + STACK_THREAD.size  # of the control file


class LocalProcess:
    """The `Process` for a local worker. It owns all that the host shares with that worker:

    - the request pipe and the reply pipe, which carry frames;
    - the claims pipe, with one byte for each task sent. The worker reads a byte before it starts a
      task, and the host revokes tasks by reading the remaining bytes itself;
    - the descriptor socket, which carries the descriptors of shared buffers;
    - the control file, which holds the id of the task to interrupt, the journal and stack dumps;
    - the parent-death pipe, whose closing kills the worker;
    - after `allow_live_stacks`, a pipe on which those are requested.

    It is made before the worker is forked. `descriptors` lists the worker's ends, in that order.
    """

    lag_s = 0.0

    def __init__(self, loop: AbstractEventLoop, watcher: Watcher, max_body_bytes: int) -> None:
        self.pid: int | None = None
        self.ended = False
        self.used_mb: int | None = None  # set if it is killed for the memory that it holds
        # Called if the fork server does not report the exit in time after a kill.
        self.on_stuck: Callable[[], None] | None = None
        self._loop = loop
        self._watcher = watcher
        self._decoder = Decoder(max_body_bytes)
        self._timer: TimerHandle | None = None
        self._interrupted_id = 0  # the id of the last task that was asked to stop
        self._forked = False
        self._killed = False
        self._orphaned = False
        self._has_left_nothing = False
        self._trouble: str | None = None
        with ExitStack() as owner:
            # Frames go through pipes, which cost half as much as a socket for each message. The
            # host keeps `their_requests` open, so writing to a dead worker cannot raise SIGPIPE.
            their_requests, requests = pipes.pipe(owner)
            self._replies, their_replies = pipes.pipe(owner)
            self._unclaimed, self._claims = pipes.pipe(owner)
            self._descriptor_socket, their_socket = pipes.socket_pair(owner)
            self._control_file = owner.enter_context(anonymous_file("control_file"))
            their_parent_death_pipe = pipes.parent_death_pipe(owner)
            has_journal = journal.reserve(self._control_file.fileno())
            self._stacks_at = journal.OFFSET + journal.SIZE if has_journal else _HEADER_BYTES
            self._control_file.truncate(self._stacks_at)
            self._control_file.seek(self._stacks_at)  # the worker shares this position
            for pipe in (self._replies, self._unclaimed, self._claims, self._descriptor_socket):
                os.set_blocking(pipe.fileno(), False)
            self._requests = pipes.PipeWriter(loop, requests)
            self._worker_only_ends = their_replies, their_socket, their_parent_death_pipe
            channel = their_requests, their_replies, self._unclaimed, their_socket
            theirs = *channel, self._control_file, their_parent_death_pipe
            self.descriptors = [each.fileno() for each in theirs]
            self._owner = owner.pop_all()
        self._watched: list[FileIO] = []
        self._stacks: StackRequester | None = None
        self._busy_poll = BusyPoll(self._replies.fileno())
        self._journal = JournalReader(
            loop, self._control_file, self._unclaimed, self._drain, watcher.on_frames
        )

    # Called by the runtime, or by the Ray relay. `interface.Process` describes most of these.

    def send(self, frame: bytes, tasks: int = 0) -> None:
        if not self.ended:
            if tasks:
                # The claim bytes go first. A worker that found none would skip the tasks.
                self._claims.write(bytes(tasks))
            self._requests.write(frame)
            self._journal.on_sent(tasks)

    def expect_reply(self) -> None:
        self._loop.call_soon(self._poll_busily)

    def send_buffer(self, shared_buffer: SharedBuffer) -> bool:
        return shared_buffer.send(self._descriptor_socket)

    def receive_buffer(self) -> SharedBuffer | None:
        return shared_buffers.receive(self._descriptor_socket)

    def revoke(self) -> int:
        count = 0 if self._unclaimed.closed else len(self._unclaimed.read(_READ_BYTES) or b"")
        self._journal.unanswered -= count
        return count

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

    def poll(self) -> None:
        self._on_readable()
        self._journal.recover()

    def set_reading(self, enabled: bool) -> None:
        """Pause or resume reading replies. While paused, the worker blocks on a full pipe."""
        if not enabled:
            self._unwatch(self._replies)
        elif self._forked and not (self.ended or self._timer or self._replies in self._watched):
            self._watch(self._replies, self._on_readable)

    def interrupt(self, task_id: int) -> None:
        if self.ended:
            return
        control_file, target = self._control_file.fileno(), INTERRUPT_TARGET.pack(task_id)
        if task_id != self._interrupted_id:
            self._interrupted_id = task_id
            os.pwrite(control_file, target, 0)
        # The worker erases the id when it acts on the interrupt, and then needs no more signals.
        if os.pread(control_file, len(target), 0) == target:
            self._signal(INTERRUPT_SIGNAL)

    def request_stack(self) -> None:
        self._signal(STACK_SIGNAL)

    def request_live_stacks(self) -> None:
        if self._stacks is not None and not self.ended:
            self._stacks.request()

    def kill(self) -> None:
        if not (self.ended or self._killed):
            self._killed = True
            self.kill_now()
            self._set_timer(_KILL_WAIT_S, self._on_kill_timeout)

    def kill_now(self) -> None:
        # The worker itself is signalled too, because it may not have made its process group yet.
        self._signal(signal.SIGKILL)
        if self.pid and not self.ended:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    # Called by the fork server's client, and by the launcher.

    def allow_live_stacks(self) -> None:
        with suppress(OSError):  # no descriptor is free, and the worker can do without
            self._stacks = StackRequester(
                self._loop, self._owner, self._control_file, self._drain, self._watcher.on_frames
            )
            self.descriptors.append(self._stacks.theirs.fileno())

    def handed_over(self) -> None:
        """Close the host's copies of the ends that only the worker may keep open."""
        for each in self._worker_only_ends:
            each.close()

    def forked(self, pid: int | None) -> None:
        """Start reading from the new worker, or kill it if that was asked for meanwhile."""
        self.pid, self._forked = pid, True
        self.set_reading(True)
        if self._killed:
            self.kill_now()

    def orphaned(self) -> None:
        """Watch the worker through a pidfd, because its fork server has died.

        The worker keeps running, but its exit status will never be known.
        """
        assert self.pid is not None
        self._orphaned = True
        self.on_stuck = None
        if self.pid:
            try:
                pidfd = self._owner.enter_context(open_pidfd(self.pid))
            except ProcessLookupError:
                self.end()
            except OSError:
                pass  # no descriptor is free, so only the reply pipe's closing will show the exit
            else:
                self._watch(pidfd, self.end)

    def end(self, status: int | None = None, trouble: str | None = None) -> None:
        """Deliver the worker's last frames, report its exit, and close every descriptor.

        `status` is the wait status. Without one the worker may still be alive, so it is killed.
        """
        if self.ended:
            return
        if status is None:
            self.kill_now()
        self._drain()
        self._journal.recover()
        self._journal.close()
        self.ended = True
        stack = os.pread(self._control_file.fileno(), _MAX_STACK_BYTES, self._stacks_at)
        code = None if status is None else os.waitstatus_to_exitcode(status)
        signalled = code is not None and code < 0
        if self._timer:
            self._timer.cancel()
        for each in list(self._watched):
            self._unwatch(each)
        self._requests.stop()
        try:
            self._watcher.on_exit(
                None if signalled else code,
                -code if code and signalled else None,
                stacks.handlers_first(stack.decode(errors="replace").strip()) or None,
                trouble or self._trouble,
                self.used_mb,
            )
        finally:
            # This comes last because the watcher calls `revoke`, which reads the claims pipe.
            self._owner.close()

    def may_be_alive(self) -> bool:
        """For one that has ended: whether it, or a process of its group, is still dying."""
        if self.pid is not None and not self._has_left_nothing:
            self._has_left_nothing = not has_live_member(self.pid)
        return self.pid is not None and not self._has_left_nothing

    def abandon(self) -> None:
        """Kill the worker and close every descriptor, without the loop or the watcher."""
        self.kill_now()
        self._journal.close()
        self.ended = True
        self._owner.close()

    def _on_readable(self) -> None:
        if not self.ended and self._read() == b"":
            self._unwatch(self._replies)
            self._watcher.on_channel_closed()
            self._await_status()

    def _poll_busily(self) -> None:
        if not self.ended and self._journal.unanswered and self._busy_poll.wait(monotonic()):
            self._on_readable()

    def _drain(self) -> None:
        # 32 reads take more than a pipe holds. There is a limit because it may be filling too.
        for _ in range(32):
            if not self._read():
                break

    def _read(self) -> bytes | None:
        """Read once, and deliver any frames. Return b"" at end of file, None if it is idle."""
        if not self._forked:
            # Replies wait until the pid is known. Otherwise the worker could count as ready, and
            # be given a task, while it cannot yet be signalled.
            return None
        data = self._replies.read(_READ_BYTES)
        if data and self._decoder.error is None:
            if frames := self._decoder.feed(data):
                self._journal.on_frames(frames)
                if self._stacks is not None:
                    self._stacks.on_frames(frames)
                self._deliver(frames)
            if self._decoder.error is not None:
                self._watcher.on_garbage(str(self._decoder.error))
        return data

    def _deliver(self, received: list[Frame]) -> None:
        self._watcher.on_frames(received)

    def _await_status(self) -> None:
        if self._timer is None:
            self._set_timer(_STATUS_WAIT_S, self._on_status_timeout)

    def _on_status_timeout(self) -> None:
        """The reply pipe has closed, but no exit status has followed."""
        if self._orphaned:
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

    def _signal(self, number: int) -> None:
        if self.pid and not self.ended:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)

    def _watch(self, file: FileIO, on_readable: Callable[[], None]) -> None:
        self._watched.append(file)
        self._loop.add_reader(file.fileno(), on_readable)

    def _unwatch(self, file: FileIO) -> None:
        if file in self._watched:
            self._watched.remove(file)
            self._loop.remove_reader(file.fileno())


def explain(error: Exception) -> str:
    """Describe a failure to start a worker, and name the limit if it ran into one."""
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ETOOMANYREFS):
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return (
            f"too many open files. The limit (RLIMIT_NOFILE) is {limit}, and each worker needs "
            "about nine. Raise it with `ulimit -n` or systemd's LimitNOFILE, or use fewer workers"
        )
    if isinstance(error, BlockingIOError):
        return f"{error}. Check the limit on processes: `ulimit -u`, or systemd's TasksMax"
    return str(error)


class FailedSpawn:
    """The `Process` for a worker that the host could not even set up. It only reports an exit."""

    pid: int | None = None
    lag_s = 0.0

    def __init__(self, loop: AbstractEventLoop, watcher: Watcher, error: Exception) -> None:
        loop.call_soon(watcher.on_exit, None, None, None, f"could not be started: {explain(error)}")

    def send(self, frame: bytes, tasks: int = 0) -> None: ...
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
