"""The host's side of live stacks. The worker's is _worker/stacks.py.

A thread of the worker answers each request, for which it needs the GIL. If C code keeps that,
`faulthandler` can dump the stacks without it. But a dump of a thread that is running Python reads
frames while they are freed, and can crash the worker. A late answer does not tell the two apart,
as many busy threads delay it too. So the threads are watched for a while before any dump.
"""

from __future__ import annotations

import os
from asyncio import AbstractEventLoop, TimerHandle
from collections.abc import Callable
from contextlib import ExitStack
from io import FileIO
from typing import NamedTuple

from yatta._launch import pipes
from yatta._platform import proc, send_signal
from yatta._wire import stacks
from yatta._wire.frames import INTERRUPT_TARGET, STACK_SIGNAL, STACK_THREAD, STACKS
from yatta._wire.framing import Frame

ANSWER_S = 0.1  # with no answer by then, the worker's threads are watched for `WATCH_S`
WATCH_S = 0.15
DUMP_S = 0.05
_MAX_DUMP_BYTES = 1 << 18
# A thread that waits for the GIL wakes every 5 ms to ask for it, which takes almost no CPU time.
_MIN_WAKES = 5
_MAX_WAITING_CPU_S = 0.0015
_MIN_KEEPING_CPU_S = 0.015  # a thread that runs Python is made to give way well before this


class _ThreadUsage(NamedTuple):
    cpu_s: float
    wakes: int


class StackRequester:
    """`drain` must deliver the replies that wait, and `deliver` takes a dump as a frame."""

    def __init__(
        self,
        loop: AbstractEventLoop,
        owner: ExitStack,
        control_file: FileIO,
        drain: Callable[[], None],
        deliver: Callable[[list[Frame]], None],
    ) -> None:
        self.theirs, self._requests = pipes.pipe(owner)
        os.set_blocking(self._requests.fileno(), False)
        self._loop = loop
        self._control_file = control_file
        self._drain = drain
        self._deliver = deliver
        self._timer: TimerHandle | None = None
        self._dump_at: int | None = None  # where in the control file the dump in progress begins
        owner.callback(self._cancel_timer)

    def request(self) -> None:
        self._requests.write(b"?")
        if self._timer is None:
            self._timer = self._loop.call_later(ANSWER_S, self._watch_threads)

    def on_frames(self, received: list[Frame]) -> None:
        is_answered = any(each.kind == STACKS and not each.task_id for each in received)
        if is_answered and self._dump_at is None:
            self._cancel_timer()

    def _watch_threads(self) -> None:
        self._timer = None
        word = os.pread(self._control_file.fileno(), STACK_THREAD.size, INTERRUPT_TARGET.size)
        (thread_id,) = STACK_THREAD.unpack(word)
        if thread_id and (before := _usage_by_thread(thread_id)):
            self._timer = self._loop.call_later(WATCH_S, self._dump_if_stuck, thread_id, before)

    def _dump_if_stuck(self, thread_id: int, before: dict[int, _ThreadUsage]) -> None:
        after = _usage_by_thread(thread_id)
        self._drain()  # if the host's loop was held up, the answer may be waiting
        if self._timer is None:
            return
        self._timer = None
        if _is_gil_kept(thread_id, before, after):
            self._dump_at = self._control_file.tell()
            # Linux gives a signal that is sent to a thread's id to that thread, and to no handler.
            send_signal(thread_id, STACK_SIGNAL)
            self._timer = self._loop.call_later(DUMP_S, self._read_dump, self._dump_at)

    def _read_dump(self, start: int) -> None:
        self._timer = self._dump_at = None
        dump = os.pread(self._control_file.fileno(), _MAX_DUMP_BYTES, start)
        if b"Fatal Python error" not in dump:  # or else the report of a crash would begin with it
            self._control_file.truncate(self._control_file.seek(start))
        text = stacks.handlers_first(dump.decode(errors="replace"))
        self._deliver([Frame(STACKS, stacks.encode({0: text}))])

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


def _usage_by_thread(thread_id: int) -> dict[int, _ThreadUsage]:
    """Of each thread in this one's process. It is empty if that cannot be read in full."""
    usage = {}
    try:
        for folder in proc(f"{thread_id}/task").iterdir():
            cpu_ns, _, wakes = (folder / "schedstat").read_bytes().split()
            usage[int(folder.name)] = _ThreadUsage(int(cpu_ns) / 1e9, int(wakes))
    except (OSError, ValueError):
        return {}
    return usage


def _is_gil_kept(
    asker: int, before: dict[int, _ThreadUsage], after: dict[int, _ThreadUsage]
) -> bool:
    """Whether `asker` kept asking for the GIL, while the others slept or one ran on and on."""
    if asker not in before or before.keys() != after.keys():
        return False
    cpu_s = {each: after[each].cpu_s - before[each].cpu_s for each in after}
    has_asked = after[asker].wakes - before[asker].wakes >= _MIN_WAKES
    if not has_asked or cpu_s[asker] > _MAX_WAITING_CPU_S:
        return False
    ran_s = [each for each in cpu_s.values() if each > _MAX_WAITING_CPU_S]
    return not ran_s or (len(ran_s) == 1 and ran_s[0] >= _MIN_KEEPING_CPU_S)
