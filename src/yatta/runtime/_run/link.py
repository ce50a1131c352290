"""Translates between the core, which speaks of tasks, and one worker, which speaks in frames."""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import Callable
from functools import partial
from pickle import dumps, loads
from typing import Any

from yatta import _django_tests
from yatta._clock import monotonic
from yatta._core.batches import Batch
from yatta._core.core import Core
from yatta._core.interface import Exit, MemoryExcess
from yatta._core.link import Usage
from yatta._core.model import SubsystemState, Task, Worker
from yatta._core.policy import Batching
from yatta._launch.interface import Ending, Process
from yatta._wire import exceptions, frames, records, segments
from yatta._wire.by_value import WithAttachments
from yatta._wire.frames import RAISED, RESULT, RUN
from yatta._wire.framing import Frame, encode
from yatta._wire.pickling import PROTOCOL
from yatta._wire.plain import decode_plain, encode_plain, is_plain
from yatta._wire.ring import BACK_TO_BACK_S, POLL_S
from yatta._wire.shared_buffers import SharedBuffer
from yatta._wire.specs import Extras, Levels, ModuleCode, Target
from yatta._wire.values import Payload, pack_call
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
_NO_ARGUMENTS = pack_call((), {}, sys.maxsize)


class WorkerLink:
    """The core's `Link`, and the launcher's `Watcher`."""

    process: Process  # set as soon as it has been spawned

    def __init__(
        self,
        core: Core,
        worker: Worker,
        pins: PinLog,
        dispatch: Callable[[], None],
        on_gone: Callable[[], None],
    ) -> None:
        self._core = core
        self._scheduler = core.scheduler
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
        self._target: Target | None = None  # as the worker last heard it
        self._levels: Levels | None = None  # the host's log levels, as the worker last heard them

    # From the core to the worker.

    @property
    def pid(self) -> int | None:
        return self.process.pid

    @property
    def lag_s(self) -> float:
        return self.process.lag_s

    def send(self, tasks: list[Task]) -> None:
        if _django_tests.are_running():
            self._tell_of_django_tests()
        if records.host_levels() is not self._levels:
            self._send_levels()
        if self._pins_sent < len(self._pins.modules):
            self._send_pins(len(self._pins.modules))
        if segments.live:
            self._segments.send_for(tasks, self.process)
        if self._scheduler.active == 1:  # else the loop has other replies to wait for
            task, answered_at = tasks[0], self._worker.answered_at
            if task.route.cost_s < POLL_S / 2 and task.sent_at - answered_at < BACK_TO_BACK_S:
                self.process.expect_reply()
        encoded: list[bytes] = []
        try:
            for task in tasks:
                self._encode_request(task, encoded)
            self.process.send(b"".join(encoded), len(tasks))
        except BaseException:
            # Or it would give a later call the descriptors just sent, and an earlier one's target.
            self._core.send_failed(self._worker, monotonic())
            raise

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

    def _encode_request(self, task: Task, encoded: list[bytes]) -> None:
        payload = task.payload
        if task.route.target is not self._target:
            self._target = task.route.target
            encoded.append(encode(frames.TARGET, _dump(self._target)))
        if type(task) is Batch:
            payload = _NO_ARGUMENTS
            encoded.append(_encode_extras(self._batches.extras(task), task.attempt))
            for call in task.calls():
                is_job = bool(call.observer and call.observer.extras.job)
                encoded.append(encode(frames.MEMBER, self._body_of(call.payload), is_job))
        elif task.observer is not None or task.attempt > 1:
            extras = None if task.observer is None else task.observer.extras
            encoded.append(_encode_extras(extras, task.attempt))
        encoded.append(encode(RUN, self._body_of(payload), task.id, task.deadline))

    def _body_of(self, payload: Payload) -> bytes:
        """For a shared buffer, send its descriptor and return nothing, if that can be done."""
        if type(payload) is bytes:
            return payload
        if isinstance(payload, WithAttachments):
            return self._body_of(payload.payload)
        assert isinstance(payload, SharedBuffer)
        return b"" if self.process.send_buffer(payload) else bytes(payload)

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
        for frame in received:
            if frame.kind in (RESULT, RAISED):
                makes_sense = self._on_reply(frame)
            else:
                makes_sense = self._on_other_frame(frame.kind, frame.task_id, frame.body)
            if not makes_sense:
                where = f"kind {frame.kind}, task {frame.task_id}"
                self.on_garbage(f"a frame that makes no sense ({where})")
                return
        has_many_callers = held_before - len(worker.tasks) >= _MANY_REPLIES
        core.after_replies(worker, monotonic())
        self._dispatch()
        if has_many_callers:
            self._scheduler.dispatch_soon()  # so that the callers' next calls share one write

    def _on_reply(self, frame: Frame) -> bool:
        """Settle one task. Like each method that takes a frame, it says whether that made sense."""
        worker, scheduler, has_raised = self._worker, self._scheduler, frame.kind == RAISED
        task = worker.tasks.get(frame.task_id)
        if task is None or not worker.may_answer(task):
            return False
        if type(task) is Batch:
            return self._batches.on_reply(task, has_raised, frame.body, frame.at, frame.seconds)
        packed = frame.body or self.process.receive_buffer()
        is_wanted = scheduler.finish(worker, task, frame.at, frame.seconds)
        if task.observer is not None:
            task.observer.on_reply(worker.id, frame.at)
        if is_wanted and (has_raised or not self._settle_if_plain(task, packed)):
            outcomes.settle(scheduler, task, has_raised, packed)
        return True

    def _settle_if_plain(self, task: Task, packed: Any) -> bool:
        """A plain result can run no code and needs no import."""
        if not is_plain(packed):
            return False
        try:
            result = decode_plain(packed)
        except (ValueError, MemoryError):
            return False
        if task.future is not None:  # else the collector ran a finalizer that cancelled it
            self._scheduler.settle(task, "ok", result)
        return True

    def _on_other_frame(self, kind: int, task_id: int, body: bytes) -> bool:
        core, worker = self._core, self._worker
        task = worker.tasks.get(task_id)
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
            batchings, job_policies = loads(body)
            handlers = {name: each and Batching(*each) for name, each in batchings.items()}
        except Exception:
            return False
        if subsystem := self._worker.mounts.in_progress:
            self._pins.on_mounted(subsystem, modules)
        self._core.mounted(self._worker, handlers, monotonic(), job_policies)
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


def _encode_extras(extras: Extras | None, attempt: int) -> bytes:
    return encode(frames.EXTRAS, _dump(extras and tuple(extras)), attempt)


def _dump(value: object) -> bytes:
    return encode_plain(value, sys.maxsize) or dumps(value, PROTOCOL)
