"""Says where a worker's tasks are, without disturbing them.

A signal would end a sleep in C code early, so a thread waits for the host's requests instead. It
needs the GIL. If a handler keeps that, the host signals this thread alone: see _launch/stacks.py.
"""

from __future__ import annotations

import _thread
import asyncio
import gc
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from types import FrameType
from typing import Any

from yatta._platform import frames_by_thread
from yatta._threads import green
from yatta._wire import frames, stacks
from yatta._worker.channel import Channel

_MAX_FRAMES = 60
# What stands between a coroutine and an async generator. They have no attributes to follow.
_OPAQUE = ("anext_awaitable", "async_generator_asend", "async_generator_athrow")
_PLUMBING = ("yatta._worker.", "yatta._batched", "asyncio.runners", "uvloop", "concurrent.futures.")


def answer_requests(pipe: int, channel: Channel, locate: Callable[[], dict[int, str]]) -> None:
    threads = green.unpatched(_thread)
    starting = threads.allocate_lock()

    def serve() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {frames.STACK_SIGNAL})
        with suppress(OSError, ValueError):  # the worker is exiting
            try:
                thread_id = frames.STACK_THREAD.pack(_thread.get_native_id())
                os.pwrite(channel.control_file.fileno(), thread_id, frames.INTERRUPT_TARGET.size)
            finally:
                starting.release()
            while os.read(pipe, 4096):
                channel.send(frames.STACKS, stacks.encode(locate()))

    starting.acquire()
    # It is no `threading.Thread`, so a handler that lists or joins threads does not meet it.
    threads.start_new_thread(serve, ())
    starting.acquire()  # or the first handler could keep the GIL before the thread had ever run


def of_thread(thread_id: int) -> str:
    return of_frame(frames_by_thread().get(thread_id))


def of_frame(frame: FrameType | None) -> str:
    """The frames from this one outwards, as far as the worker's call of the handler."""
    found: list[FrameType] = []
    while frame is not None and not _is_entry(frame):
        if not _is_plumbing(frame):
            found.append(frame)
        elif frame.f_code.co_name == "on_interrupt":
            found.clear()  # a signal handler runs on top of the frame that it interrupted
        frame = frame.f_back
    return _format(found)


def of_task(task: asyncio.Task[Any], thread_id: int) -> str:
    """Where a coroutine waits or, if it is running, where its loop's thread is."""
    if getattr(task.get_coro(), "cr_running", False):
        return of_thread(thread_id)
    awaiting = islice(_awaiting(task), 100 * _MAX_FRAMES)  # tasks can await each other in a ring
    return _format([frame for frame in awaiting if not _is_plumbing(frame)][::-1])


def _awaiting(task: object) -> Iterator[FrameType]:
    """The frames of a suspended task, and of any task that it awaits, outermost first."""
    while isinstance(task, asyncio.Task):
        step: Any = task.get_coro()
        while step is not None:
            while type(step).__name__ in _OPAQUE:
                step = next(iter(gc.get_referents(step)), None)
            if frame := _first(step, "cr_frame", "ag_frame", "gi_frame"):
                yield frame
            step = _first(step, "cr_await", "ag_await", "gi_yieldfrom")
        task = getattr(task, "_fut_waiter", None)


def _first(subject: object, *names: str) -> Any:
    return next((each for name in names if (each := getattr(subject, name, None))), None)


def _is_plumbing(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_PLUMBING)


def _is_entry(frame: FrameType) -> bool:
    return frame.f_globals.get("__package__") == "yatta._worker" and frame.f_code.co_name in (
        "invoke",
        "_run",
        "_handle_frames",
    )


def _format(found: list[FrameType]) -> str:
    return "".join(
        f'  File "{each.f_code.co_filename}", line {each.f_lineno} in {each.f_code.co_name}\n'
        for each in found[:_MAX_FRAMES]
    )
