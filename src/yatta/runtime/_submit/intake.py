"""Turns a call into a task. Every call takes this path, so it is kept short."""

from __future__ import annotations

import asyncio
from asyncio import _get_running_loop
from collections.abc import Callable, Iterable
from contextvars import Context, copy_context
from dataclasses import dataclass
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING

from yatta._core.core import Core
from yatta._core.task import FROM_CALL, IN_SERIES, Route, Task
from yatta._errors import PayloadError, QueueFullError, YattaError
from yatta._task_context import NO_CALLS_FROM_HANDLERS, in_a_handler
from yatta._wire import values
from yatta._wire.shared_buffers import TooLargeError
from yatta._wire.specs import Extras
from yatta._wire.values import MAX_INLINE_BYTES, Payload, pack_call
from yatta.runtime._config.settings import Settings
from yatta.runtime._submit.call import DEFAULTS, AnyFuture, Args, Call, Kwargs, Options
from yatta.runtime._submit.context import CarriedContext
from yatta.runtime._submit.job_run import JobGroup, JobRequest, JobRun
from yatta.runtime._submit.observer import Observer
from yatta.runtime._submit.router import Ref, Router, carries_function, is_carried

if TYPE_CHECKING:
    from yatta.runtime._submit.blocking_call import BlockingCall
    from yatta.runtime._submit.tracing import Tracer


class Intake:
    def __init__(self, settings: Settings, core: Core, router: Router) -> None:
        self._loop = asyncio.get_running_loop()
        self.thread_id = get_ident()  # the one on which the loop was last seen to run
        self._core = core
        self._admission = core.admission
        self._scheduler = core.scheduler
        self._accept = core.scheduler.accept
        self._router = router
        self._routes = router.known
        self.max_payload_bytes = settings.max_payload_bytes
        self._context = CarriedContext(settings.context)
        self._tracer = _tracer() if settings.tracing else None
        self._always_observed = bool(settings.context or settings.tracing)
        self._no_deadlines = settings.inline
        # A call whose options are this very object needs nothing from `_apply`.
        is_plain = not (self._always_observed or self._no_deadlines)
        self._plain = DEFAULTS if is_plain else None
        # Inline arguments are not measured, unless enough of them could wait to pass the bound.
        self._unmeasured = tuple if self._admission.small_bytes >= MAX_INLINE_BYTES else None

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

    def call(self, function: object, args: Args, kwargs: Kwargs, options: Options) -> Call:
        # On Python 3.11, to ask which loop is running is a system call.
        if get_ident() != self.thread_id or not self._loop.is_running():
            self.check_loop()
        try:
            route = self._routes[function]
        except (KeyError, TypeError):
            route = None
        if route is None:
            self._refuse_if_paused(function)
            route, args = self._router.find(function, args)
        policy = route.subsystem.policy
        if (
            self._scheduler.active >= self._admission.check_from
            or policy.max_queue is not None
            or route.subsystem.pool.waiting_bytes
        ):
            self._refuse_if_paused(function)
            self._refuse_if_full(route, options)
        try:
            payload = pack_call(args, kwargs, self.max_payload_bytes)
        except Exception as error:
            route.stats.outcomes["refused"] += 1
            raise explain_packing(route, args, kwargs, error, self.max_payload_bytes) from error

        call = Call(loop=self._loop)
        call.core = self._core
        call.task = task = Task(route, payload, call, policy.timeout_ms, policy.retries)
        try:
            if type(payload) is not self._unmeasured:
                self._measure(task, options)
            if options is not self._plain or policy.queue_timeout_ms:
                self._apply(options, task, call)
            self._accept(task, monotonic(), True)
        except YattaError as error:
            _note_refusal(task, call, error)
            raise
        return call

    # The same in two steps, for a call from another thread.

    def pack(self, function: object, args: Args, kwargs: Kwargs, options: Options) -> PackedCall:
        """On the caller's thread. A failure is kept for `admit`, which can name the handler."""
        route = self._router.find_known(function)
        sent = (function, *args) if (carried := is_carried(function, route)) else args
        try:
            captured = None if options is self._plain else self._capture()
            payload = pack_call(sent, kwargs, self.max_payload_bytes)
            return function, carried, route, payload, captured
        except Exception as error:
            return function, carried, None, PackingFailure(sent, kwargs, error), None

    def may_refuse(self, packed: PackedCall, options: Options, arriving: int) -> bool:
        """Any thread: whether a call could be refused, behind `arriving` others."""
        _, _, route, payload, _ = packed
        if route is None or self._scheduler.active + arriving >= self._admission.check_from:
            return True
        assert not isinstance(payload, PackingFailure)
        is_measured = type(payload) is not self._unmeasured
        if is_measured and not self._admission.surely_fits(values.size_of(payload)):
            return True
        subsystem, pool = route.subsystem, route.subsystem.pool
        if options.slot is not None and pool.slots[options.slot % len(pool.slots)].outage:
            return True
        return subsystem.policy.max_queue is not None or pool.outage is not None

    def admit(self, call: BlockingCall, packed: PackedCall, options: Options, now: float) -> None:
        function, carried, route, payload, captured = packed
        if route is None or not route.subsystem.is_open:
            self._refuse_if_paused(function)
            route, _ = self._router.find(function, (), carried)
        policy = route.subsystem.policy
        if (
            self._scheduler.active >= self._admission.check_from
            or policy.max_queue is not None
            or route.subsystem.pool.waiting_bytes
        ):
            self._refuse_if_paused(function)
            self._refuse_if_full(route, options)
        if isinstance(payload, PackingFailure):
            route.stats.outcomes["refused"] += 1
            raise payload.explain(route, self.max_payload_bytes)
        call.task = task = Task(route, payload, call, policy.timeout_ms, policy.retries)
        try:
            if type(payload) is not self._unmeasured:
                self._measure(task, options)
            if captured is not None or policy.queue_timeout_ms:
                self._apply(options, task, call, captured)
            self._accept(task, now, True)
        except YattaError as error:
            _note_refusal(task, call, error)
            raise

    def admit_jobs(
        self, ref: Ref, requests: Iterable[JobRequest], on_stopped: Callable[[list[JobRun]], None]
    ) -> list[JobRun]:
        """No queue is too full for a job, since a host claims little more than it can begin."""
        route, _ = self._router.find(ref, ())
        group = JobGroup(self._core, self._loop, on_stopped)
        runs, now = [], monotonic()
        self._scheduler.dispatch_soon()  # so that they share one write
        for owner, identity, arguments, wanted_ms, max_company in requests:
            timeout_ms = 0 if self._no_deadlines else wanted_ms
            runs.append(run := JobRun(group, route, owner, identity, timeout_ms, max_company))
            try:
                run.payload = pack_call((arguments,), {}, self.max_payload_bytes)
                run.size_bytes = len(arguments)
                self._accept(run, now, True)
            except TooLargeError as error:
                run.refuse(explain_packing(route, (), {}, error, self.max_payload_bytes))
            except YattaError as error:
                run.refuse(error)
        return runs

    def _capture(self) -> Captured:
        context = copy_context()
        return context, self._context.pack(context)

    def _refuse_if_paused(self, function: object) -> None:
        """Ask before routing and pickling, which would be wasted and could fail another way."""
        try:
            self._admission.check_not_paused()
        except YattaError:
            self._router.stats_of(function).outcomes["refused"] += 1
            raise

    def _refuse_if_full(self, route: Route, options: Options) -> None:
        """Ask before pickling, so that a flood of large calls is refused cheaply."""
        try:
            if not options.is_counted:
                self._scheduler.make_room(route, 0, monotonic())
        except QueueFullError:
            if options.timing is not IN_SERIES:  # a map waits, and asks again
                route.stats.outcomes["refused"] += 1
                route.stats.shed += 1
            raise

    def _measure(self, task: Task, options: Options) -> None:
        task.size_bytes = values.size_of(task.payload)
        # A map's item may pass the bound. Otherwise a large one could wait for ever.
        if not (options.is_counted or options.timing is IN_SERIES):
            self._scheduler.make_room(task.route, task.size_bytes, monotonic())

    def _apply(
        self, options: Options, task: Task, call: AnyFuture, captured: Captured | None = None
    ) -> None:
        route, subsystem = task.route, task.route.subsystem
        if self._no_deadlines:
            task.timeout_ms = 0
        elif options.timeout_ms is not None:
            task.timeout_ms = options.timeout_ms
        task.timing = options.timing
        if options.retries is not None:
            task.retries = options.retries
        if options.timing is FROM_CALL and not self._no_deadlines:
            wait_ms = options.queue_timeout_ms
            task.queue_timeout_ms = (
                subsystem.policy.queue_timeout_ms if wait_ms is None else wait_ms
            )
        if options.slot is not None:
            slots = subsystem.pool.slots
            task.queue = subsystem.queue(slots[options.slot % len(slots)], options.priority)
            task.key = options.slot
        elif options.priority is not None:
            task.queue = subsystem.queue(None, options.priority, route.batching)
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
        if (
            self._always_observed
            or options.is_chunk
            or options.on_progress is not None
            or options.stream is not None
        ):
            context, carried = captured or self._capture()
            extras = Extras(
                streams=options.stream is not None,
                is_chunk=options.is_chunk,
                reports_progress=options.on_progress is not None,
                context=carried,
            )
            task.observer = observer = Observer(
                extras, context, options.on_progress, options.stream
            )
            if self._tracer:
                trace = context.run(self._tracer.begin, task, call, observer)
                observer.extras = extras._replace(trace=trace)


def _note_refusal(task: Task, call: AnyFuture, error: YattaError) -> None:
    task.route.stats.outcomes["refused"] += 1
    task.route.stats.shed += isinstance(error, QueueFullError)
    if task.observer is not None:
        call.set_exception(error)  # this ends its span, if it has one
        call.exception()
    # The call and its task refer to each other, and would keep a large payload alive until the
    # next garbage collection.
    task.future = task.payload = None


@dataclass(frozen=True, slots=True)
class PackingFailure:
    args: Args
    kwargs: Kwargs
    error: Exception

    def explain(self, route: Route, max_bytes: int) -> PayloadError:
        if isinstance(self.error, PayloadError):  # of a context variable
            return self.error
        return explain_packing(route, self.args, self.kwargs, self.error, max_bytes)


Captured = tuple[Context, bytes | None]  # the caller's context, and its carried variables, pickled
# The function, whether it is among the arguments, its route if that is known already, the
# arguments, and the caller's context if the options need it. It is a plain tuple because one is
# built for every blocking call.
PackedCall = tuple[object, bool, Route | None, Payload | PackingFailure, Captured | None]


def explain_packing(
    route: Route, args: Args, kwargs: Kwargs, error: BaseException, max_bytes: int
) -> PayloadError:
    """The error for a call that could not be pickled. It names the argument at fault."""
    if isinstance(error, TooLargeError):
        return values.too_large(f"The arguments of {route}", error, max_bytes)
    if carries_function(route):
        function, *rest = args
        if not values.can_pickle(function):
            variable = values.blame_variable(function)
            what = f"{variable} of {route}" if variable else f"The callable {route}"
            return values.cannot_cross(what, "pickled", error)
        args = tuple(rest)
    what = f"{values.blame_argument(args, kwargs)} of {route}"
    return values.cannot_cross(what, "pickled", error)


def _tracer() -> Tracer:
    try:
        from yatta.runtime._submit.tracing import Tracer
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'tracing=True needs OpenTelemetry. Install Yatta with its "otel" extra.'
        ) from error
    return Tracer()
