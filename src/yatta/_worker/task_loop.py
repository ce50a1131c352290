"""The one-task worker's loop: claim a task, run it, and reply. serial.py has the rarer steps."""

from __future__ import annotations

from collections.abc import Coroutine
from contextvars import Context
from types import CoroutineType
from typing import Any, Protocol

from yatta._clock import monotonic
from yatta._task_context import TaskContext
from yatta._wire.frames import OVER_MEMORY_LIMIT, RESULT, RUN
from yatta._wire.framing import Frame
from yatta._wire.handlers import Function
from yatta._wire.plain import decode_plain, encode_plain, is_plain
from yatta._wire.specs import Extras, Request, Target
from yatta._worker import hooks
from yatta._worker.calls import Codec, Reply, invoke
from yatta._worker.channel import Channel
from yatta._worker.child_processes import MIN_SPAWN_S
from yatta._worker.memory import MemoryLimit
from yatta._worker.variables import BaseVariables

_run_in = Context.run


class RareSteps(Protocol):
    def run_with_extras(
        self, extras: Extras, request: Request, call: tuple[Function, Any, Any]
    ) -> Any: ...
    def run_coroutine(self, coroutine: Coroutine[Any, Any, Any], context: Context) -> Any: ...
    def after_stopped_task(self, task_id: int) -> None: ...
    def after_slow_task(self) -> None: ...


class TaskLoop:
    def __init__(
        self,
        channel: Channel,
        codec: Codec,
        task_context: TaskContext,
        variables: BaseVariables,
        memory_limit: MemoryLimit | None,
        steps: RareSteps,
    ) -> None:
        self.current_id = 0  # the task that is running, or 0 between tasks
        self.stop_requested_id = 0  # the last task that the host asked to stop
        self._channel = channel
        self._codec = codec
        self._max_payload_bytes = codec.max_payload_bytes
        self._task_context = task_context
        self._variables = variables
        self._memory_limit = memory_limit
        self._steps = steps
        self._target: Target | None = None  # the one that `_function` is for
        self._function: Function = invoke
        # These are kept until the reply has gone, since freeing them can be slow.
        self._inputs: object = None
        self._result: object = None

    def run_tasks(self) -> Frame:
        """Go on until a frame comes that is about something else, and return that."""
        channel = self._channel
        while True:
            frame = channel.next_frame()
            if frame.kind == RUN:
                self._run(frame.task_id, channel.request_for(frame))
            elif not channel.absorb(frame):
                self._target, self._function = None, invoke  # a mount may replace it
                return frame
            del frame  # or an idle worker would keep its last arguments

    def _run(self, task_id: int, request: Request) -> None:
        # The id is set before the claim. The host may interrupt a task as soon as it is claimed,
        # and an interrupt for any id but this one is ignored.
        self.current_id = task_id
        if not self._channel.claim():
            self.current_id = 0
            return
        self._task_context.request = request
        began = monotonic()
        kind, body = self._reply_to(request)
        self.current_id = 0
        seconds = monotonic() - began
        if self.stop_requested_id == task_id:
            self._steps.after_stopped_task(task_id)
        elif seconds > MIN_SPAWN_S:
            self._steps.after_slow_task()
        if self._memory_limit is not None:
            self._inputs = self._result = None  # so that they do not count
            if self._memory_limit.exceeded():
                # This goes before the reply, or the host would answer that with another task.
                self._channel.send(OVER_MEMORY_LIMIT)
        self._channel.send(kind, body, task_id, began, seconds)
        self._task_context.request = self._inputs = self._result = None

    def _reply_to(self, request: Request) -> Reply:
        try:
            self._result = result = self._call(request)
        except BaseException as error:
            return self._codec.error(error)
        if (body := encode_plain(result, self._max_payload_bytes)) is not None:
            return RESULT, body
        return self._codec.result(request[1], result)

    def _call(self, request: Request) -> Any:
        payload: Any
        _, target, payload, _, _, extras = request
        if target is self._target and is_plain(payload):
            function, (args, kwargs) = self._function, decode_plain(payload)
        else:
            function, args, kwargs = self._codec.load(target, payload)
            self._target, self._function = target, function
        context = self._variables.context.copy()
        self._inputs = args, kwargs, context
        if extras is not None:
            call = function, args, kwargs
            return _run(context, self._steps.run_with_extras, extras, request, call)
        if type(result := _run(context, invoke, function, args, kwargs)) is CoroutineType:
            return self._steps.run_coroutine(result, context)
        return result


def _run(context: Context, function: Function, first: Any, second: Any, third: Any) -> Any:
    if (installed := hooks.installed) is not None:
        return installed.around_call(_run_in, context, function, first, second, third)
    return _run_in(context, function, first, second, third)
