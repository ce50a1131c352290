"""The one way in. `Intake.admit` turns every kind of call into a task.

An awaited call, a blocking one, an executor's, a map's item and a job differ only in who packs the
arguments, in which clock starts the deadline (`Options.timing`), and in who is told (the future).
"""

from __future__ import annotations

import asyncio
from asyncio import _get_running_loop
from contextvars import Context, copy_context
from threading import get_ident
from typing import TYPE_CHECKING, Any

from yatta._clock import monotonic
from yatta._core.core import Core
from yatta._core.model import Route, Task
from yatta._core.policy import FROM_CALL, FROM_SEND, IN_SERIES, MAX_RETRIES
from yatta._errors import QueueFullError, YattaError
from yatta._task_context import NO_CALLS_FROM_HANDLERS, in_a_handler
from yatta._wire.specs import Extras
from yatta._wire.values import Payload, pack_call, size_of
from yatta.runtime._config.settings import Settings
from yatta.runtime._submit.call import Args, Call, Kwargs
from yatta.runtime._submit.context import CarriedContext
from yatta.runtime._submit.observer import Observer
from yatta.runtime._submit.options import DEFAULTS, Options
from yatta.runtime._submit.packing import PackingFailure
from yatta.runtime._submit.router import Router

if TYPE_CHECKING:
    from yatta.runtime._submit.tracing import Tracer

Captured = tuple[Context, bytes | None]  # the caller's context, and its carried variables, pickled

_SMALL_BYTES = 1 << 10


class Intake:
    def __init__(self, settings: Settings, core: Core, router: Router) -> None:
        self._loop = asyncio.get_running_loop()
        self._is_loop_running = self._loop.is_running
        self.thread_id = get_ident()  # the one on which the loop was last seen to run
        self._core = core
        self._admission = core.admission
        self._scheduler = core.scheduler
        self.router = router
        self._routes = router.known
        self.max_payload_bytes = settings.max_payload_bytes
        self._context = CarriedContext(settings.context)
        self._tracer = _tracer() if settings.tracing else None
        self._always_observed = bool(settings.context or settings.tracing)
        self._no_deadlines = settings.inline
        # A call whose options are this very object needs nothing from `_apply`.
        is_plain = not (self._always_observed or self._no_deadlines)
        self._plain = DEFAULTS if is_plain else None
        # Smaller arguments do not count towards `max_queue_mb`, unless that is very low.
        self._counted_from_bytes = _SMALL_BYTES if core.admission.small_bytes >= _SMALL_BYTES else 0

    def check_loop(self) -> None:
        if _get_running_loop() is not self._loop:
            if in_a_handler():
                raise RuntimeError(NO_CALLS_FROM_HANDLERS)
            raise RuntimeError(
                "This runtime belongs to the event loop, and the thread, that started it. "
                "From another thread, use runtime.blocking or asyncio.run_coroutine_threadsafe. "
                "If a blocking call started it, `await runtime.start()` moves it to this loop."
            )
        self.thread_id = get_ident()

    def call(
        self, function: object, args: Args, kwargs: Kwargs, options: Options, call: Any = None
    ) -> Any:
        """Make a call from the loop, and return its future: a new `Call`, unless one is given."""
        # On Python 3.11, to ask which loop is running is a system call.
        if get_ident() != self.thread_id or not self._is_loop_running():
            self.check_loop()
        if call is None:
            call = Call(loop=self._loop)
        call.core = self._core
        call.task = self.admit(call, function, args, kwargs, options)
        return call

    def admit(
        self,
        future: Any,
        function: object,
        args: Args,
        kwargs: Kwargs,
        options: Options,
        captured: Captured | None = None,
        payload: Payload | PackingFailure = None,
        is_carried: bool | None = None,
    ) -> Task:
        """Queue a task, or raise.

        The last three are what a caller's own thread has prepared: its context, the packed
        arguments, and whether the function is among them.
        """
        route = None if is_carried else self.known_route(function)
        if route is None:
            self._refuse_if_paused(function)
            route, args = self.router.find(function, args, is_carried)
        subsystem = route.subsystem
        if (
            self._scheduler.active >= self._admission.check_from
            or subsystem.max_queue is not None
            or subsystem.pool.waiting_bytes
        ):
            self._refuse_if_paused(function)
            self._refuse_if_full(route, options)
        try:
            if payload is None:
                payload = pack_call(args, kwargs, self.max_payload_bytes)
        except BaseException as error:
            # A `SystemExit` is for the caller, unless that is not on this stack.
            if not (isinstance(error, Exception) or options.timing is FROM_SEND):
                raise
            payload = PackingFailure(args, kwargs, error)
        if type(payload) is PackingFailure:
            route.stats.count("refused")
            raise payload.explain(route, self.max_payload_bytes)

        task = Task(route, payload, future)  # type: ignore[arg-type]
        try:
            if not self._is_small(payload):
                self._measure(task, options)
            if options is not self._plain or subsystem.queue_timeout_ms:
                self._apply(options, task, future, captured)
            self._scheduler.accept(task, monotonic())
        except YattaError as error:
            route.stats.note_refusal(error)
            if task.observer is not None and self._tracer:
                future.set_exception(error)  # this ends its span
                future.exception()
            # The future and its task refer to each other, and would keep a large payload alive
            # until the next garbage collection.
            task.future = task.payload = None
            raise
        return task

    # For a caller on another thread.

    def capture(self, options: Options) -> Captured | None:
        """The caller's context, if these options could need it."""
        return self._capture() if self._always_observed or _is_observed(options) else None

    def restore(self, values: dict[str, object]) -> Captured:
        """A context in which the runtime's variables have these values, by name."""
        context = self._context.restore(values)
        return context, self._context.pack(context)

    def known_route(self, function: object) -> Route | None:
        """That of a function with a name, if an earlier call has made it."""
        try:
            return self._routes.get(function)
        except TypeError:  # it has no hash
            return None

    def may_refuse(self, route: Route, options: Options, payload: Any, arriving: int) -> bool:
        """Whether a packed call could be refused, behind `arriving` others."""
        subsystem, pool = route.subsystem, route.subsystem.pool
        place = pool if options.slot is None else pool.slots[options.slot % len(pool.slots)]
        return (
            self._scheduler.active + arriving >= self._admission.check_from
            or subsystem.max_queue is not None
            or place.outage is not None
            or not (self._is_small(payload) or self._admission.surely_fits(size_of(payload)))
        )

    def _is_small(self, payload: object) -> bool:
        return type(payload) is bytes and len(payload) < self._counted_from_bytes

    def _capture(self) -> Captured:
        context = copy_context()
        return context, self._context.pack(context)

    def _refuse_if_paused(self, function: object) -> None:
        """Ask before routing and pickling, which would be wasted and could fail another way."""
        try:
            self._admission.check_not_paused()
        except YattaError as error:
            self.router.stats_of(function).note_refusal(error)
            raise

    def _refuse_if_full(self, route: Route, options: Options) -> None:
        """Ask before pickling, so that a flood of large calls is refused cheaply."""
        try:
            if not options.is_counted:
                self._scheduler.make_room(route, 0, monotonic())
        except QueueFullError as error:
            if options.timing is not IN_SERIES:  # a map waits, and asks again
                route.stats.note_refusal(error)
            raise

    def _measure(self, task: Task, options: Options) -> None:
        task.size_bytes = size_of(task.payload)
        # A map's item may pass the bound. Otherwise a large one could wait for ever.
        if not (options.is_counted or options.timing is IN_SERIES):
            self._scheduler.make_room(task.route, task.size_bytes, monotonic())

    def _apply(self, options: Options, task: Task, future: Any, captured: Captured | None) -> None:
        route, subsystem = task.route, task.route.subsystem
        if self._no_deadlines:
            task.timeout_ms = 0
        elif options.timeout_ms is not None:
            task.timeout_ms = options.timeout_ms
        task.timing = options.timing
        if options.retries is not None:
            task.retries = min(options.retries, MAX_RETRIES)
        if options.timing is FROM_CALL and not self._no_deadlines:
            wait_ms = options.queue_timeout_ms
            task.queue_timeout_ms = subsystem.queue_timeout_ms if wait_ms is None else wait_ms
        if options.slot is not None:
            slots = subsystem.pool.slots
            task.queue = subsystem.queue(slots[options.slot % len(slots)], options.priority)
            task.key = options.slot
        elif options.priority is not None:
            task.queue = subsystem.queue(None, options.priority, route.batching)
        elif (job := options.job) is not None:
            # A job with a one-task worker to itself needs no limit on its company.
            most = job.max_company if route.batching or subsystem.pool.multitask else None
            task.queue = subsystem.queue(None, None, route.batching, True, most)
            if route.batching is not None and job.number > 1:
                task.membership.group = object()  # it may have made its last batch raise
        if options.stream is not None:
            if route.batching is not None:
                raise TypeError(
                    f"{route} is batched, and so cannot be streamed. Use run() or map()."
                )
            # A stream gets a route of its own. A new route counts as slow, so no task is
            # prefetched behind a generator that may run for a long time.
            task.route = Route(subsystem, route.handler, route.function, route.stats)
        elif options.is_chunk:
            task.route = route.for_chunks()
            if route.batching is not None and options.slot is None:
                task.queue = subsystem.queue(None, options.priority)
        if self._always_observed or _is_observed(options):
            self._observe(options, task, future, *(captured or self._capture()))

    def _observe(
        self, options: Options, task: Task, future: Any, context: Context, carried: bytes | None
    ) -> None:
        stream, job, on_progress = options.stream, options.job, options.on_progress
        extras = Extras(
            stream is not None, options.is_chunk, on_progress is not None, carried, None,
            job and job[:2],
        )  # fmt: skip
        wake = job.on_release if job else None if stream is None else stream._wake
        task.observer = observer = Observer(extras, context, on_progress, stream, wake)
        if self._tracer:
            linked = job.enqueuer_trace if job else None
            trace = context.run(self._tracer.begin, task, future, observer, linked)
            observer.extras = extras._replace(trace=trace)


def _is_observed(options: Options) -> bool:
    return options.is_chunk or options.on_progress is not None or options.stream is not None


def _tracer() -> Tracer:
    try:
        from yatta.runtime._submit.tracing import Tracer
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'tracing=True needs OpenTelemetry. Install Yatta with its "otel" extra.'
        ) from error
    return Tracer()
