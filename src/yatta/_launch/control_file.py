"""The host's side of a worker's control file. _wire/frames.py says what it holds."""

from __future__ import annotations

import os
from contextlib import ExitStack

from yatta._platform import anonymous_file
from yatta._wire import stacks
from yatta._wire.frames import INTERRUPT_TARGET, STACK_THREAD

_MAX_STACK_BYTES = 1 << 15
_HEADER_BYTES = INTERRUPT_TARGET.size + STACK_THREAD.size


class ControlFile:
    def __init__(self, owner: ExitStack) -> None:
        self.file = file = owner.enter_context(anonymous_file("control_file"))
        self._interrupted_id = 0  # the id of the last task that was asked to stop
        file.truncate(_HEADER_BYTES)
        file.seek(_HEADER_BYTES)  # the worker shares this position

    def ask_to_interrupt(self, task_id: int) -> bool:
        """Name the task to interrupt, and return whether the worker still needs a signal.

        The worker erases the id when it acts on the interrupt.
        """
        target = INTERRUPT_TARGET.pack(task_id)
        if task_id != self._interrupted_id:
            self._interrupted_id = task_id
            os.pwrite(self.file.fileno(), target, 0)
        return os.pread(self.file.fileno(), len(target), 0) == target

    def read_stacks(self) -> str | None:
        """What `faulthandler` has dumped, if anything."""
        dump = os.pread(self.file.fileno(), _MAX_STACK_BYTES, _HEADER_BYTES)
        return stacks.handlers_first(dump.decode(errors="replace").strip()) or None
