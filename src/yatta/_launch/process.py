"""The host's side of one worker on this machine."""

from __future__ import annotations

import os
import signal
import socket
from asyncio import AbstractEventLoop, TimerHandle
from collections.abc import Callable
from contextlib import ExitStack, suppress
from io import FileIO

from yatta._launch import pipes
from yatta._launch.interface import Watcher
from yatta._platform import anonymous_file, has_linux_extras
from yatta._wire import shared_buffers
from yatta._wire.frames import INTERRUPT_SIGNAL, INTERRUPT_TARGET, STACK_SIGNAL, Decoder
from yatta._wire.shared_buffers import SharedBuffer

_READ_BYTES = 1 << 16
_STATUS_WAIT_S = 0.25  # from one sign of death to the exit status, which names the signal
_KILL_WAIT_S = 0.5
_LONGEST_STACK_BYTES = 1 << 15


class LocalProcess:
    lag_s = 0.0

    def __init__(self, loop: AbstractEventLoop, watcher: Watcher, max_body_bytes: int) -> None:
        self.pid: int | None = None
        self.ended = False
        self.on_stuck: Callable[[], None] | None = None  # the template has not done its part
        self._loop = loop
        self._watcher = watcher
        self._decoder = Decoder(max_body_bytes)
        self._timer: TimerHandle | None = None
        self._interrupted = 0  # the id of the last task that was asked to stop
        self._born = False
        self._killed = False
        self._orphaned = False
        self._trouble: str | None = None
        with ExitStack() as owner:
            # Pipes, which cost half as much as a socket for each message. We keep the reading end
            # of `orders` too, so that writing to a dead worker cannot raise SIGPIPE.
            their_requests, requests = pipes.pipe(owner)
            self._replies, their_replies = pipes.pipe(owner)
            self._unclaimed, self._claims = pipes.pipe(owner)
            self._descriptor_socket, their_descriptor_socket = map(
                owner.enter_context, socket.socketpair()
            )
            self._control_file = owner.enter_context(anonymous_file("control_file"))
            their_parent_death_pipe = pipes.parent_death_pipe(owner)
            self._control_file.write(INTERRUPT_TARGET.pack(0))
            for pipe in (self._replies, self._unclaimed, self._claims, self._descriptor_socket):
                os.set_blocking(pipe.fileno(), False)
            self._requests = pipes.Writer(loop, requests)
            self._given_away = their_replies, their_descriptor_socket, their_parent_death_pipe
            channel = their_requests, their_replies, self._unclaimed, their_descriptor_socket
            theirs = *channel, self._control_file, their_parent_death_pipe
            self.descriptors = [each.fileno() for each in theirs]
            self._owner = owner.pop_all()
        self._watched: list[FileIO] = []

    # For the runtime.

    def send(self, frame: bytes, tasks: int = 0) -> None:
        if not self.ended:
            if tasks:
                self._claims.write(bytes(tasks))  # first, or the worker would skip the tasks
            self._requests.write(frame)

    def send_buffer(self, shared_buffer: SharedBuffer) -> bool:
        return shared_buffer.send(self._descriptor_socket)

    def receive_buffer(self) -> SharedBuffer | None:
        return shared_buffers.receive(self._descriptor_socket)

    def revoke(self) -> int:
        return 0 if self._unclaimed.closed else len(self._unclaimed.read(_READ_BYTES) or b"")

    def usage(self) -> tuple[int, float] | None:
        import psutil  # only now, because every worker imports this module

        with suppress(psutil.Error, OSError):
            if self.pid and not self.ended:
                process = psutil.Process(self.pid)
                return process.memory_info().rss, sum(process.cpu_times()[:2])
        return None

    def poll(self) -> None:
        if not self.ended and self._read() == b"":
            self._unwatch(self._replies)
            self._watcher.on_channel_closed()
            self._await_status()

    def listen(self, wanted: bool) -> None:
        """While nobody listens, the worker waits as soon as its pipe is full."""
        if not wanted:
            self._unwatch(self._replies)
        elif self._born and not (self.ended or self._timer or self._replies in self._watched):
            self._watch(self._replies, self.poll)

    def interrupt(self, task_id: int) -> None:
        if self.ended:
            return
        control_file, target = self._control_file.fileno(), INTERRUPT_TARGET.pack(task_id)
        if task_id != self._interrupted:
            self._interrupted = task_id
            os.pwrite(control_file, target, 0)
        if os.pread(control_file, len(target), 0) == target:  # else the worker has heard already
            self._signal(INTERRUPT_SIGNAL)

    def request_stack(self) -> None:
        self._signal(STACK_SIGNAL)

    def kill(self) -> None:
        if not (self.ended or self._killed):
            self._killed = True
            self._kill_group()
            self._after(_KILL_WAIT_S, self._give_up)

    # For the template.

    def handed_over(self) -> None:
        for each in self._given_away:
            each.close()

    def forked(self, pid: int | None) -> None:
        self.pid, self._born = pid, True
        self.listen(True)
        if self._killed:
            self._kill_group()

    def orphaned(self) -> None:
        """The template has died, so no exit status will come. The worker itself carries on."""
        assert self.pid is not None
        self._orphaned = True
        self.on_stuck = None
        if has_linux_extras() and hasattr(os, "pidfd_open"):
            try:
                pidfd = self._owner.enter_context(FileIO(os.pidfd_open(self.pid)))
            except ProcessLookupError:
                self.end()
            except OSError:
                pass  # out of descriptors; the closing of its channel will have to do
            else:
                self._watch(pidfd, self.end)

    def end(self, status: int | None = None, trouble: str | None = None) -> None:
        if self.ended:
            return
        if status is None:
            self._kill_group()
        for _ in range(32):  # more than a pipe holds, in case a stray fork is still writing
            if not self._read():
                break
        self.ended = True
        notes = os.pread(self._control_file.fileno(), _LONGEST_STACK_BYTES, INTERRUPT_TARGET.size)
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
                notes.decode(errors="replace").strip() or None,
                trouble or self._trouble,
            )
        finally:
            self._owner.close()  # last, because the watcher asks what was never claimed

    def abandon(self) -> None:
        self._kill_group()
        self.ended = True
        self._owner.close()

    def _read(self) -> bytes | None:
        if not self._born:
            return None  # or a task could go to a worker that cannot yet be signalled
        data = self._replies.read(_READ_BYTES)
        if data and self._decoder.error is None:
            if frames := self._decoder.feed(data):
                self._watcher.on_frames(frames)
            if self._decoder.error is not None:
                self._watcher.on_garbage(str(self._decoder.error))
        return data

    def _await_status(self) -> None:
        if self._timer is None:
            self._after(_STATUS_WAIT_S, self._outlived_channel)

    def _outlived_channel(self) -> None:
        if self._orphaned:
            self.end()
        else:
            self._trouble = "closed its channel to the host"
            self.kill()

    def _give_up(self) -> None:
        on_stuck = self.on_stuck
        self.end()
        if on_stuck:
            on_stuck()

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        # In two steps, so that news which came while the loop was blocked is read first.
        self._timer = self._loop.call_later(seconds, self._soon, action)

    def _soon(self, action: Callable[[], None]) -> None:
        self._timer = self._loop.call_later(0.005, action)

    def _kill_group(self) -> None:
        self._signal(signal.SIGKILL)  # it may not have made its group yet
        if self.pid and not self.ended:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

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


class FailedSpawn:
    """A worker for which the host could not even make pipes. It only reports its own exit."""

    pid: int | None = None
    lag_s = 0.0

    def __init__(self, loop: AbstractEventLoop, watcher: Watcher, error: Exception) -> None:
        loop.call_soon(watcher.on_exit, None, None, None, f"could not be started: {error}")

    def send(self, frame: bytes, tasks: int = 0) -> None: ...
    def receive_buffer(self) -> None: ...
    def usage(self) -> None: ...
    def poll(self) -> None: ...
    def interrupt(self, task_id: int) -> None: ...
    def request_stack(self) -> None: ...
    def kill(self) -> None: ...

    def send_buffer(self, shared_buffer: SharedBuffer) -> bool:
        return False

    def revoke(self) -> int:
        return 0
