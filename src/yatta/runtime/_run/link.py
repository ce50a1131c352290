"""Translates between the core, which speaks of tasks, and one worker, which speaks in frames."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pickle import STACK_GLOBAL, dumps, loads
from time import monotonic

from yatta import _django_tests
from yatta._core.batches import Batch
from yatta._core.core import Core
from yatta._core.interface import Exit, MemoryExcess
from yatta._core.link import Usage
from yatta._core.model import SubsystemState, Task, Worker
from yatta._core.policy import Batching
from yatta._launch.interface import Ending, Process
from yatta._polling import BACK_TO_BACK_S, POLL_S
from yatta._wire import exceptions, frames, journal, records, segments
from yatta._wire.by_value import WithAttachments
from yatta._wire.frames import RAISED, RESULT, RESULTS, Frame, encode
from yatta._wire.pickling import PROTOCOL
from yatta._wire.shared_buffers import SharedBuffer
from yatta._wire.specs import Levels, ModuleCode
from yatta._wire.values import Payload
from yatta.runtime._run import outcomes
from yatta.runtime._run.batches import BatchLink
from yatta.runtime._run.pins import PinLog
from yatta.runtime._run.sharing import SegmentSender
from yatta.runtime._run.stacks import StackLink
from yatta.runtime._submit.loading import load_then
from yatta.runtime._submit.observer import log_record

_log = logging.getLogger("yatta")

# This many replies in one read suggest many callers, each of which is about to call again.
_MANY_REPLIES = 4
_WRAPPERS = frozenset({SharedBuffer, WithAttachments})


class WorkerLink:
    """The core's `Link`, and the launcher's `Watcher`."""

    process: Process

    def __init__(
        self,
        core: Core,
        worker: Worker,
        pins: PinLog,
        dispatch: Callable[[], None],
        on_gone: Callable[[], None],
    ) -> None:
        self._core = core
        self._worker = worker
        self._dispatch = dispatch
        self._on_gone = on_gone
        self._batches = BatchLink(core.scheduler, worker)
        self.stacks = StackLink(worker)
        self._pins = pins
        self._pins_sent = 0
        self._segments = SegmentSender()
        self._loading: asyncio.Task[None] | None = None  # the error of a mount
        self._mount_code: list[ModuleCode] = []  # what the mount in progress has imported
        self._trusted = True  # until it sends something that breaks the protocol
        self._buffers_sent = 0  # for the frame that is being encoded
        self._levels: Levels | None = None  # the host's log levels, as the worker last heard them

    # From the core to the worker.

    @property
    def pid(self) -> int | None:
        return self.process.pid

    @property
    def lag_s(self) -> float:
        return self.process.lag_s

    def send(self, tasks: Sequence[Task]) -> None:
        if _django_tests.are_running():
            self._tell_of_django_tests()
        if records.host_levels() is not self._levels:
            self._send_levels()
        if self._pins_sent < len(self._pins.modules):
            self._send_pins(len(self._pins.modules))
        if segments.live:
            self._segments.send_for(tasks, self.process)
        self._buffers_sent = 0
        try:
            requests = [
                (
                    task.id,
                    task.route.target,
                    self._unwrap(task.payload) if type(task.payload) in _WRAPPERS else task.payload,
                    task.deadline,
                    task.attempt,
                    task.observer and task.observer.extras,
                )
                if type(task) is not Batch
                else self._batches.request(task, self._unwrap)
                for task in tasks
            ]
            frame = encode(frames.RUN, dumps(requests, PROTOCOL), self._buffers_sent)
            self.process.send(frame, len(requests))
        except MemoryError:
            self.process.kill()  # or it would take the descriptors just sent for a later call's
            raise
        if self._core.scheduler.active == 1:  # else the loop has other replies to wait for
            task, answered_at = tasks[0], self._worker.answered_at
            if task.route.cost_s < POLL_S / 2 and task.sent_at - answered_at < BACK_TO_BACK_S:
                self.process.expect_reply()

    def revoke(self) -> int | None:
        return self.process.revoke()

    def ping(self) -> None:
        self.process.send(encode(frames.PING))

    def mount(self, subsystem: SubsystemState) -> None:
        if _django_tests.are_running():
            self._tell_of_django_tests()
        self._send_levels()
        request, pins_needed = self._pins.request(subsystem)
        self._send_pins(pins_needed)
        self.process.send(encode(frames.MOUNT, dumps(request, PROTOCOL)))
        # The import may set levels of its own. Sending the host's again puts them back on top.
        self._levels = None

    def unmount(self, subsystem: SubsystemState) -> None:
        self.process.send(encode(frames.UNMOUNT, subsystem.name.encode()))

    def credit(self, task: Task, weight: int) -> None:
        self.process.send(encode(frames.CREDIT, weight.to_bytes(8) if weight else b"", task.id))

    def interrupt(self, task: Task) -> None:
        if self._worker.multitask:
            self.process.send(encode(frames.CANCEL, task_id=task.id))
        else:
            self.process.interrupt(task.id)

    def request_stack(self) -> None:
        self.process.request_stack()

    def request_live_stacks(self) -> None:
        self.process.request_live_stacks()

    def usage(self) -> Usage | None:
        usage = self.process.usage()
        return usage and Usage(*usage)

    def poll(self) -> None:
        self.process.poll()

    def stop(self) -> None:
        self.process.send(encode(frames.STOP))

    def kill(self) -> None:
        self.process.kill()

    def kill_now(self) -> None:
        self.process.kill_now()

    def _unwrap(self, payload: Payload) -> Payload:
        if type(payload) is WithAttachments:
            payload = payload.payload
        return self._share(payload) if type(payload) is SharedBuffer else payload

    def _share(self, buffer: SharedBuffer) -> bytes | None:
        """Send the buffer's descriptor and return None, or failing that, return its contents."""
        if not self.process.send_buffer(buffer):
            return bytes(buffer)
        self._buffers_sent += 1
        return None

    def _tell_of_django_tests(self) -> None:
        self.process.send(encode(frames.DJANGO_TESTS))

    def _send_levels(self) -> None:
        self._levels = records.host_levels()
        self.process.send(encode(frames.LEVELS, dumps(self._levels)))

    def _send_pins(self, end: int) -> None:
        if modules := self._pins.modules[self._pins_sent : end]:
            self._pins_sent = end
            self.process.send(encode(frames.PINS, dumps(modules, PROTOCOL)))

    # From the worker to the core.

    def on_frames(self, received: list[Frame]) -> None:
        if not self._trusted:
            return
        worker, core = self._worker, self._core
        held_before = len(worker.tasks)
        for kind, task_id, began_at, seconds, body in received:
            if kind == RESULTS:
                makes_sense = self._on_results(task_id, body)
            elif kind in (RESULT, RAISED):
                makes_sense = self._on_reply(kind, task_id, began_at, seconds, body)
            else:
                makes_sense = self._on_other_frame(kind, task_id, worker.tasks.get(task_id), body)
            if not makes_sense:
                self.on_garbage(f"a frame that makes no sense (kind {kind}, task {task_id})")
                return
        has_many_callers = held_before - len(worker.tasks) >= _MANY_REPLIES
        core.after_replies(worker, monotonic())
        self._dispatch()
        if has_many_callers:
            core.scheduler.dispatch_soon()  # so that the callers' next calls share one write

    def _on_reply(
        self, kind: int, task_id: int, began_at: float, seconds: float, body: bytes
    ) -> bool:
        """Settle one task. Like each method that takes a frame, it says whether that made sense."""
        worker, scheduler = self._worker, self._core.scheduler
        task = worker.tasks.get(task_id)
        # A one-task worker must answer in the order in which it was asked.
        if task is None or not (worker.multitask or task_id == next(iter(worker.tasks))):
            return False
        if type(task) is Batch:
            return self._batches.on_reply(task, kind == RAISED, body, began_at, seconds)
        packed = body or self.process.receive_buffer()
        is_wanted = scheduler.finish(worker, task, began_at, seconds)
        if task.observer is not None:
            task.observer.on_reply(worker.id, began_at)
        if is_wanted:
            outcomes.settle(scheduler, task, kind == RAISED, packed)
        return True

    def _on_results(self, count: int, body: bytes) -> bool:
        worker = self._worker
        try:
            entries = journal.decode(body, min(count, len(body)))
            # The first few may have been recovered from the journal already.
            while entries and entries[0][0] not in worker.tasks:
                del entries[0]
            if not entries:
                return count > 0
            task_ids, began_ats, run_times, results = zip(*entries, strict=True)
        except (EOFError, TypeError, ValueError):
            return False
        if bytes in map(type, results):
            if (loaded := _load_plain(results)) is None:
                return all(
                    self._on_reply(RESULT, task_id, at, run_s, _as_pickle(result))
                    for task_id, at, run_s, result in entries
                )
            results = loaded
        if worker.multitask or task_ids != tuple(islice(worker.tasks, len(task_ids))):
            return False
        tasks = list(islice(worker.tasks.values(), len(task_ids)))
        self._core.scheduler.finish_all(worker, tasks, began_ats, run_times, results)
        # Only jobs have an observer here, and a job's result is always a `str`.
        if str in map(type, results):
            for task, began_at in zip(tasks, began_ats, strict=True):
                if task.observer is not None:
                    task.observer.on_reply(worker.id, began_at)
        return True

    def _on_other_frame(self, kind: int, task_id: int, task: Task | None, body: bytes) -> bool:
        core, worker = self._core, self._worker
        observer = task and task.observer
        if kind == frames.ITEM and type(task) is Batch:
            return self._batches.on_item(task, body or self.process.receive_buffer())
        if kind == frames.ITEM and task and observer and observer.extras.streams:
            packed = body or self.process.receive_buffer()
            core.item_sent(task)
            if not task.is_settled:
                observer.on_item(packed)
        elif kind == frames.LOG:
            (observer.on_log if observer else log_record)(body)
        elif kind == frames.PROGRESS:
            for call in task.calls() if task else ():
                if not call.is_settled and call.observer:
                    call.observer.on_progress(body)
        elif kind == frames.PONG:
            core.pong(worker)
        elif kind == frames.OVER_MEMORY_LIMIT:
            if worker.in_service:
                _log.info("%s has passed max_worker_memory_mb, and retires.", worker)
            core.retire(worker, monotonic())
        elif kind == frames.JOB_WAIT:
            core.job_wait(worker, task_id, has_begun=bool(body))
        elif kind == frames.IMPORT_BEGAN:
            core.import_began(worker, task_id, monotonic())
        elif kind == frames.IMPORT_ENDED:
            core.import_ended(worker, task_id, monotonic())
        elif kind == frames.STACKS:
            return self.stacks.on_frame(body, is_answer=not task_id)
        elif kind == frames.MODULE_CODE:
            return self._on_module_code(body, is_from_mount=not task_id)
        elif kind in (frames.MOUNTED, frames.MOUNT_FAILED):
            return self._on_mount_answer(body, succeeded=kind == frames.MOUNTED)
        else:
            return False
        return True

    def _on_module_code(self, body: bytes, *, is_from_mount: bool) -> bool:
        try:
            module = ModuleCode(*loads(body))
        except Exception:
            return False
        (self._mount_code.append if is_from_mount else self._pins.on_imported)(module)
        return True

    def _on_mount_answer(self, body: bytes, *, succeeded: bool) -> bool:
        modules, self._mount_code = self._mount_code, []
        if not succeeded:
            self._loading = load_then(partial(exceptions.unpack, body), self._on_mount_failure)
            return self._trusted  # unless the error has just failed to load
        try:
            handlers = {name: each and Batching(*each) for name, each in loads(body).items()}
        except Exception:
            return False
        if subsystem := self._worker.mounts.in_progress:
            self._pins.on_mounted(subsystem, modules)
        self._core.mounted(self._worker, handlers, monotonic())
        return True

    def _on_mount_failure(self, error: BaseException | None, failure: BaseException | None) -> None:
        if error is None:
            self.on_garbage(f"an error that cannot be loaded ({failure!r})")
        else:
            self._core.mounted(self._worker, error, monotonic())
            self._core.after_replies(self._worker, monotonic())
            self._dispatch()

    def on_revoked(self, count: int) -> None:
        now = monotonic()
        self._core.revoked(self._worker, count, now)
        self._core.after_replies(self._worker, now)
        self._dispatch()

    def on_garbage(self, what: str) -> None:
        if self._trusted:
            self._trusted = False
            self._core.protocol_error(self._worker, what, monotonic())
            self._dispatch()

    def on_channel_closed(self) -> None:
        self._core.channel_closed(self._worker, monotonic())

    def on_exit(self, ending: Ending) -> None:
        code, signal, stack, trouble, used_mb = ending
        worker = self._worker
        self.stacks.on_exit(stack)
        self._segments.close()
        limit_mb = worker.slot.needs.hard_memory_limit_mb
        memory = MemoryExcess(limit_mb, used_mb) if limit_mb and used_mb else None
        self._core.exited(worker, Exit(code, signal, stack, trouble, memory), monotonic())
        self._on_gone()


def _load_plain(results: tuple[object, ...]) -> tuple[object, ...] | None:
    """Unpickle the results that are pickles, unless one could run code, need an import or fail."""
    if not any(type(each) is bytes and STACK_GLOBAL in each for each in results):
        with suppress(Exception):
            return tuple([loads(each) if type(each) is bytes else each for each in results])
    return None


def _as_pickle(result: object) -> bytes:
    return result if type(result) is bytes else dumps(result)
