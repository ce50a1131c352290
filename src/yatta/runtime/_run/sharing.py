"""Gives one worker each segment before the first task that needs it, and takes it back."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from yatta._core.model import Task
from yatta._launch.interface import Process
from yatta._wire import frames, segments
from yatta._wire.by_value import WithAttachments
from yatta._wire.framing import encode
from yatta._wire.segments import Segment


class SegmentSender:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()
        self._sent: dict[int, weakref.ref[Segment]] = {}

    def send_for(self, tasks: Sequence[Task], process: Process) -> None:
        """Call this before sending the tasks' own buffers, since descriptors arrive in order."""
        for call in (call for task in tasks for call in task.calls()):
            if type(payload := call.payload) is WithAttachments:
                for each in payload.attachments:
                    if type(each) is Segment and each.id not in self._sent:
                        for segment in segments.with_nested([each]):
                            self._send(segment, process)

    def close(self) -> None:
        self._sent.clear()

    def _send(self, segment: Segment, process: Process) -> None:
        if segment.id not in self._sent:
            on_freed = partial(self._on_freed, segment.id, process)
            self._sent[segment.id] = weakref.ref(segment, on_freed)
            is_passed = segment.file is not None and process.send_buffer(segment.file)
            body = b"" if is_passed else bytes(segment)
            process.send(encode(frames.SHARE, body, segment.id))

    def _on_freed(self, segment_id: int, process: Process, _: object) -> None:
        """On any thread, or in a child that the host has forked."""
        if os.getpid() == self._pid:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._release, segment_id, process)

    def _release(self, segment_id: int, process: Process) -> None:
        if self._sent.pop(segment_id, None) is not None:
            process.send(encode(frames.RELEASE, task_id=segment_id))
