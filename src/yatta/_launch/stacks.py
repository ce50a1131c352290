"""The host's side of live stacks. The worker's is _worker/stacks.py."""

from __future__ import annotations

import os
from asyncio import AbstractEventLoop, TimerHandle
from collections.abc import Callable
from contextlib import ExitStack, suppress
from io import FileIO

from yatta._launch import pipes
from yatta._platform import has_linux_extras
from yatta._wire import stacks
from yatta._wire.frames import INTERRUPT_TARGET, STACK_SIGNAL, STACK_THREAD, STACKS, Frame

ANSWER_S = 0.25  # a thread that has not had the GIL by then is taken to be kept from it by C code
DUMP_S = 0.05
_MAX_DUMP_BYTES = 1 << 18


class StackRequester:
    def __init__(
        self,
        loop: AbstractEventLoop,
        owner: ExitStack,
        control_file: FileIO,
        deliver: Callable[[list[Frame]], None],
    ) -> None:
        self.theirs, self._requests = pipes.pipe(owner)
        os.set_blocking(self._requests.fileno(), False)
        self._loop = loop
        self._control_file = control_file
        self._deliver = deliver
        self._timer: TimerHandle | None = None
        self._dump_at: int | None = None  # where in the control file the dump in progress begins
        owner.callback(self._cancel_timer)

    def request(self) -> None:
        self._requests.write(b"?")
        if self._timer is None:
            self._timer = self._loop.call_later(ANSWER_S, self._force_dump)

    def on_frames(self, received: list[Frame]) -> None:
        is_answered = any(kind == STACKS and not task_id for kind, task_id, _, _, _ in received)
        if is_answered and self._dump_at is None:
            self._cancel_timer()

    def _force_dump(self) -> None:
        """Have `faulthandler` dump the stacks, which stand still while C code holds the GIL.

        Linux gives a signal that is sent to a thread's id to that thread, and so to no handler.
        """
        self._timer = None
        word = os.pread(self._control_file.fileno(), STACK_THREAD.size, INTERRUPT_TARGET.size)
        (thread_id,) = STACK_THREAD.unpack(word)
        if thread_id and has_linux_extras():
            self._dump_at = self._control_file.tell()
            with suppress(ProcessLookupError, PermissionError):
                os.kill(thread_id, STACK_SIGNAL)
            self._timer = self._loop.call_later(DUMP_S, self._read_dump, self._dump_at)

    def _read_dump(self, start: int) -> None:
        self._timer = self._dump_at = None
        dump = os.pread(self._control_file.fileno(), _MAX_DUMP_BYTES, start)
        if b"Fatal Python error" not in dump:  # or else the report of a crash would begin with it
            self._control_file.truncate(self._control_file.seek(start))
        text = stacks.handlers_first(dump.decode(errors="replace"))
        self._deliver([(STACKS, 0, 0.0, 0.0, stacks.encode({0: text}))])

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
