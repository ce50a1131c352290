"""The host's end of its channel to one worker. _worker/channel.py has the other end."""

from __future__ import annotations

from asyncio import AbstractEventLoop
from collections.abc import Callable
from contextlib import ExitStack, suppress
from enum import Enum
from io import FileIO

from yatta._launch import pipes
from yatta._launch.interface import Watcher
from yatta._launch.stacks import StackRequester
from yatta._wire import ring, shared_buffers
from yatta._wire.framing import Decoder, Frame
from yatta._wire.ring import CorruptRingError, RingReader, RingWriter
from yatta._wire.shared_buffers import SharedBuffer

_CORRUPT = "nothing that can be read, as its shared memory was overwritten"


class ChannelState(Enum):
    # Replies wait until the pid is known. Otherwise the worker could count as ready, and be given
    # a task, while it cannot yet be signalled.
    UNOPENED = "unopened"
    OPEN = "open"
    PAUSED = "paused"  # the loop does not read, so the worker will block on a full ring
    HUNG_UP = "hung up"  # the worker has closed its end
    CLOSED = "closed"


UNOPENED, OPEN, PAUSED, HUNG_UP, CLOSED = ChannelState


class HostChannel:
    """Sends frames to a worker, and passes those that come back to the watcher. It has:

    - the socket of the request ring, that of the reply ring, and the file that holds both rings;
    - the descriptor socket, which carries the descriptors of shared buffers;
    - the control file, which holds the id of the task to interrupt, and stack dumps;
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
        self._request_socket, their_requests = pipes.socket_pair(owner)
        self.reply_socket, their_replies = pipes.socket_pair(owner)
        rings = owner.enter_context(ring.create_file())
        self._descriptor_socket, their_socket = pipes.socket_pair(owner)
        self._descriptor_socket.setblocking(False)
        parent_death_pipe = pipes.parent_death_pipe(owner)
        theirs = their_requests, their_replies, rings, their_socket
        self._worker_only_ends = *theirs, parent_death_pipe
        self.descriptors = [each.fileno() for each in (*theirs, control_file, parent_death_pipe)]
        self._requests = RingWriter(rings.fileno(), ring.REQUESTS, self._request_socket.fileno())
        self._replies = RingReader(rings.fileno(), ring.REPLIES, self.reply_socket.fileno())
        self._is_awaiting_room = False
        self._is_expecting_reply = False
        self._stacks: StackRequester | None = None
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
        if self._is_readable():
            self._move(OPEN if enabled else PAUSED)

    def close(self) -> None:
        """Stop using the loop. `revoke` still works, until the owner closes the descriptors."""
        self._move(CLOSED)
        self._await_room(False)

    # `LocalProcess` offers these as its own, and `interface.Process` describes them.

    def send(self, data: bytes, tasks: int = 0) -> None:
        if self._state is not CLOSED:
            self._requests.grant(tasks)
            try:
                if not self._requests.write(data):
                    self._await_room(not self._requests.flush())
            except CorruptRingError:
                self._loop.call_soon(self._report_corruption)

    def expect_reply(self) -> None:
        if self._state is OPEN and not self._is_expecting_reply:
            self._loop.call_soon(self._poll_for_reply)
            self._is_expecting_reply = True

    def send_buffer(self, shared_buffer: SharedBuffer) -> bool:
        return shared_buffer.send(self._descriptor_socket)

    def receive_buffer(self) -> SharedBuffer | None:
        return shared_buffers.receive(self._descriptor_socket)

    def revoke(self) -> int:
        try:
            return self._requests.revoke()
        except CorruptRingError:
            if self._state is not CLOSED:
                self._loop.call_soon(self._report_corruption)
            return 0  # any of its tasks may have begun

    def request_live_stacks(self) -> None:
        if self._stacks is not None and self._state is not CLOSED:
            self._stacks.request()

    def poll(self) -> None:
        if self._is_readable():
            is_open = self._replies.clear_wake_ups()
            self.drain()
            if not is_open and self._is_readable():
                self._move(HUNG_UP)
                self._watcher.on_channel_closed()
                self._on_hung_up()

    def drain(self) -> None:
        """Deliver the frames that have arrived, and have the next one wake the loop."""
        if not self._is_readable() or self._decoder.error is not None:
            return
        self._is_expecting_reply = False
        self._replies.ask_to_wake()
        try:
            frames = self._decoder.feed(self._replies.read())
        except CorruptRingError:
            self._report_corruption()
            return
        if frames:
            if self._stacks is not None:
                self._stacks.on_frames(frames)
            self.deliver(frames)
        if self._decoder.error is not None:
            self._watcher.on_garbage(self._decoder.error)

    def _is_readable(self) -> bool:
        return self._state is OPEN or self._state is PAUSED

    def _move(self, state: ChannelState) -> None:
        """The loop watches the reply socket exactly while the state is OPEN."""
        if state is OPEN and self._state is not OPEN:
            self._loop.add_reader(self.reply_socket.fileno(), self.poll)
        elif state is not OPEN and self._state is OPEN:
            self._loop.remove_reader(self.reply_socket.fileno())
        self._state = state

    def _poll_for_reply(self) -> None:
        if self._is_expecting_reply and self._is_readable():
            self._replies.stay_awake()  # not sooner, as Ctrl-C can make the loop lose a callback
            self._replies.poll()
            self.drain()

    def _await_room(self, is_needed: bool) -> None:
        if is_needed and not self._is_awaiting_room:
            self._loop.add_reader(self._request_socket.fileno(), self._on_room)
        elif self._is_awaiting_room and not is_needed:
            self._loop.remove_reader(self._request_socket.fileno())
        self._is_awaiting_room = is_needed

    def _on_room(self) -> None:
        try:
            self._await_room(self._requests.clear_wake_ups() and not self._requests.flush())
        except CorruptRingError:
            self._await_room(False)
            self._report_corruption()

    def _report_corruption(self) -> None:
        if self._state is not CLOSED:
            self._watcher.on_garbage(_CORRUPT)

    def _on_descriptors_closed(self) -> None:
        """This leaves the loop alone, which may have closed before the worker was abandoned."""
        self._state = CLOSED
        self._requests.close()
        self._replies.close()
