"""The host's ends of one worker's pipes. _worker/channel.py has the other ends."""

from __future__ import annotations

import os
from asyncio import AbstractEventLoop
from collections.abc import Callable
from contextlib import ExitStack, suppress
from enum import Enum
from io import FileIO
from time import monotonic

from yatta._launch import pipes
from yatta._launch.interface import Watcher
from yatta._launch.journal import JournalReader
from yatta._launch.stacks import StackRequester
from yatta._polling import BusyPoll
from yatta._wire import shared_buffers
from yatta._wire.frames import Decoder, Frame
from yatta._wire.shared_buffers import SharedBuffer

_READ_BYTES = 1 << 16


class ChannelState(Enum):
    # Replies wait until the pid is known. Otherwise the worker could count as ready, and be given
    # a task, while it cannot yet be signalled.
    UNOPENED = "unopened"
    OPEN = "open"
    PAUSED = "paused"  # the loop does not read, so the worker will block on a full pipe
    HUNG_UP = "hung up"  # the worker has closed its end of the reply pipe
    CLOSED = "closed"


UNOPENED, OPEN, PAUSED, HUNG_UP, CLOSED = ChannelState
_READABLE = OPEN, PAUSED


class HostChannel:
    """Sends frames to a worker, and passes those that come back to the watcher. It has:

    - the request pipe and the reply pipe, which carry frames;
    - the claims pipe, with one byte for each task sent. The worker reads a byte before it starts a
      task, and the host revokes tasks by reading the remaining bytes itself;
    - the descriptor socket, which carries the descriptors of shared buffers;
    - the control file, which holds the id of the task to interrupt, the journal and stack dumps;
    - the parent-death pipe, whose closing kills the worker;
    - after `allow_live_stacks`, a pipe on which those are requested.

    `descriptors` lists the worker's ends, in that order. `owner` closes them all.
    """

    def __init__(
        self,
        loop: AbstractEventLoop,
        owner: ExitStack,
        control_file: FileIO,
        watcher: Watcher,
        max_body_bytes: int,
        on_hung_up: Callable[[], None],
    ) -> None:
        self.deliver: Callable[[list[Frame]], None] = watcher.on_frames
        self._state = UNOPENED
        self._loop = loop
        self._control_file = control_file
        self._watcher = watcher
        self._on_hung_up = on_hung_up
        self._decoder = Decoder(max_body_bytes)
        # Frames go through pipes, which cost half as much as a socket for each message. The host
        # keeps `their_requests` open, so writing to a dead worker cannot raise SIGPIPE.
        their_requests, requests = pipes.pipe(owner)
        self.replies, their_replies = pipes.pipe(owner)
        self._unclaimed, self._claims = pipes.pipe(owner)
        self._descriptor_socket, their_socket = pipes.socket_pair(owner)
        their_parent_death_pipe = pipes.parent_death_pipe(owner)
        for pipe in (self.replies, self._unclaimed, self._claims, self._descriptor_socket):
            os.set_blocking(pipe.fileno(), False)
        self._worker_only_ends = their_replies, their_socket, their_parent_death_pipe
        theirs = their_requests, their_replies, self._unclaimed, their_socket
        self.descriptors = [
            each.fileno() for each in (*theirs, control_file, their_parent_death_pipe)
        ]
        self._requests = pipes.PipeWriter(loop, requests)
        self._busy_poll = BusyPoll(self.replies.fileno())
        self._stacks: StackRequester | None = None
        self.journal = JournalReader(loop, control_file, self._unclaimed, self.drain, self.deliver)
        owner.callback(self._on_descriptors_closed)

    def allow_live_stacks(self, owner: ExitStack) -> None:
        with suppress(OSError):  # no descriptor is free, and the worker can do without
            self._stacks = StackRequester(
                self._loop, owner, self._control_file, self.drain, self._watcher.on_frames
            )
            self.descriptors.append(self._stacks.theirs.fileno())

    def handed_over(self) -> None:
        """Close the host's copies of the ends that only the worker may keep open."""
        for each in self._worker_only_ends:
            each.close()

    def open(self) -> None:
        if self._state is UNOPENED:
            self._move(OPEN)

    def set_reading(self, enabled: bool) -> None:
        if self._state in _READABLE:
            self._move(OPEN if enabled else PAUSED)

    def close(self) -> None:
        """Stop using the loop. `revoke` still works, until the owner closes the descriptors."""
        self._move(CLOSED)
        self._requests.stop()
        self.journal.close()

    # `LocalProcess` offers these as its own, and `interface.Process` describes them.

    def send(self, frame: bytes, tasks: int = 0) -> None:
        if self._state is not CLOSED:
            if tasks:
                # The claim bytes go first. A worker that found none would skip the tasks.
                self._claims.write(bytes(tasks))
            self._requests.write(frame)
            self.journal.on_sent(tasks)

    def expect_reply(self) -> None:
        self._loop.call_soon(self._poll_busily)

    def send_buffer(self, shared_buffer: SharedBuffer) -> bool:
        return shared_buffer.send(self._descriptor_socket)

    def receive_buffer(self) -> SharedBuffer | None:
        return shared_buffers.receive(self._descriptor_socket)

    def revoke(self) -> int:
        count = 0 if self._unclaimed.closed else len(self._unclaimed.read(_READ_BYTES) or b"")
        self.journal.unanswered -= count
        return count

    def request_live_stacks(self) -> None:
        if self._stacks is not None and self._state is not CLOSED:
            self._stacks.request()

    def poll(self) -> None:
        self._on_readable()
        self.journal.recover()

    def drain(self) -> None:
        """Deliver what the reply pipe holds."""
        # 32 reads take more than a pipe holds. There is a limit because it may be filling too.
        for _ in range(32):
            if not self._read():
                break

    def _move(self, state: ChannelState) -> None:
        """The loop watches the reply pipe exactly while the state is OPEN."""
        if state is OPEN and self._state is not OPEN:
            self._loop.add_reader(self.replies.fileno(), self._on_readable)
        elif state is not OPEN and self._state is OPEN:
            self._loop.remove_reader(self.replies.fileno())
        self._state = state

    def _on_descriptors_closed(self) -> None:
        """This leaves the loop alone, which may have closed before the worker was abandoned."""
        self._state = CLOSED
        self.journal.close()

    def _on_readable(self) -> None:
        if self._read() == b"":
            self._move(HUNG_UP)
            self._watcher.on_channel_closed()
            self._on_hung_up()

    def _poll_busily(self) -> None:
        if self._state is OPEN and self.journal.unanswered and self._busy_poll.wait(monotonic()):
            self._on_readable()

    def _read(self) -> bytes | None:
        """Read once, and deliver any frames. Return b"" at end of file, None if it is idle."""
        if self._state not in _READABLE:
            return None
        data = self.replies.read(_READ_BYTES)
        if data and self._decoder.error is None:
            if frames := self._decoder.feed(data):
                self.journal.on_frames(frames)
                if self._stacks is not None:
                    self._stacks.on_frames(frames)
                self.deliver(frames)
            if self._decoder.error is not None:
                self._watcher.on_garbage(str(self._decoder.error))
        return data
