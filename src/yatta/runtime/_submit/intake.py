"""Turns a call into a task. This is the path that every call takes, so it is kept short."""

from __future__ import annotations

import asyncio
from asyncio import _get_running_loop
from contextvars import copy_context
from time import monotonic
from typing import TYPE_CHECKING, Any, Never

from yatta._core.core import Core
from yatta._core.task import Route, Task
from yatta._errors import PayloadError, WorkPausedError, YattaError
from yatta._wire import values
from yatta._wire.shared_buffers import TooLargeError
from yatta._wire.specs import Extras
from yatta._wire.values import pack_call
from yatta.runtime._config.settings import Settings
from yatta.runtime._submit.call import DEFAULTS, Call, Observers, Options
from yatta.runtime._submit.context import CarriedContext
from yatta.runtime._submit.router import Router, carries_function

if TYPE_CHECKING:
    from yatta.runtime._submit.tracing import Tracer


class Intake:
    def __init__(self, settings: Settings, core: Core, router: Router) -> None:
        self._loop = asyncio.get_running_loop()
        self._core = core
        self._accept = core.scheduler.accept
        self._router = router
        self._routes = router.known
        self._max_bytes = settings.max_payload_bytes
        self._context = CarriedContext(settings.context)
        self._tracer = _tracer() if settings.tracing else None
        self._always_heard = bool(settings.context or settings.tracing)
        self._timeless = settings._inline
        self._plain = None if self._always_heard or self._timeless else DEFAULTS

    def check_loop(self) -> None:
        if _get_running_loop() is not self._loop:
            raise RuntimeError(
                "This runtime belongs to the event loop, and the thread, that started it. "
                "From anywhere else, use asyncio.run_coroutine_threadsafe(..., that_loop)."
            )

    def call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options
    ) -> Call:
        if (loop := _get_running_loop()) is not self._loop:
            self.check_loop()
        try:
            route = self._routes[function]
        except (KeyError, TypeError):
            route = None
        if route is None:
            route, args = self._router.find(function, args)
        try:
            payload = pack_call(args, kwargs, self._max_bytes)
        except Exception as error:
            route.stats.outcomes["refused"] += 1
            raise self._explain(route, args, kwargs, error) from error

        policy = route.subsystem.policy
        call = Call(loop=loop)
        call.core = self._core
        call.task = task = Task(route, payload, call, policy.timeout_ms, policy.retries)
        try:
            if options is not self._plain:
                self._apply(options, call)
            self._accept(task, monotonic())
        except YattaError:
            route.stats.outcomes["refused"] += 1
            task.future = task.payload = None  # or the cycle would keep a large payload alive
            raise
        return call

    def refuse_paused(self, function: Any, *_: object) -> Never:
        self.check_loop()
        self._router.stats_of(function).outcomes["refused"] += 1
        raise WorkPausedError("Work is paused. Calls are accepted again after resume_work().")

    def _apply(self, options: Options, call: Call) -> None:
        task = call.task
        route, subsystem = task.route, task.route.subsystem
        if self._timeless:
            task.timeout_ms = 0
        elif options.timeout_ms is not None:
            task.timeout_ms = options.timeout_ms
        task.deadline_from_send = options.deadline_from_send
        if options.retries is not None:
            task.retries = options.retries
        if options.slot is not None:
            slots = subsystem.pool.slots
            task.queue = subsystem.queues[slots[options.slot % len(slots)]]
        if options.stream is not None:
            # A new route counts as slow, so nothing is sent to wait behind a stream.
            task.route = Route(subsystem, route.handler, route.target, route.stats)
        if self._always_heard or options.on_progress is not None or options.stream is not None:
            context = copy_context()
            extras = Extras(
                streams=options.stream is not None,
                reports_progress=options.on_progress is not None,
                context=self._context.pack(context),
                trace=self._tracer.begin(call) if self._tracer else None,
            )
            task.observers = Observers(extras, context, options.on_progress, options.stream)

    def _explain(
        self, route: Route, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception
    ) -> PayloadError:
        if isinstance(error, TooLargeError):
            return values.too_large(f"The arguments of {route}", error, self._max_bytes)
        if not carries_function(route):
            what = f"{values.blame_argument(args, kwargs)} of {route}"
        elif values.can_pickle(args[0]):
            what = f"{values.blame_argument(args[1:], kwargs)} of {route}"
        else:
            what = f"The callable {route}"
        return values.cannot_cross(what, "pickled", error)


def _tracer() -> Tracer:
    try:
        from yatta.runtime._submit.tracing import Tracer
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'tracing=True needs OpenTelemetry. Install Yatta with its "otel" extra.'
        ) from error
    return Tracer()
