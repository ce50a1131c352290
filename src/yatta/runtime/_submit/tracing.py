"""A span for each task. Imported only when `tracing` is on."""

from __future__ import annotations

import time
from functools import partial

from opentelemetry import context, propagate, trace

from yatta._clock import monotonic
from yatta._core.model import Task
from yatta.runtime._submit.call import AnyFuture
from yatta.runtime._submit.observer import Observer


class Tracer:
    def __init__(self) -> None:
        self._tracer = trace.get_tracer("yatta")

    def begin(
        self, task: Task, call: AnyFuture, observer: Observer, linked: dict[str, str] | None
    ) -> dict[str, str]:
        """Start the call's span, and return what a worker needs to join it."""
        route = task.route
        names = {"yatta.subsystem": route.subsystem.name, "yatta.handler": route.handler}
        other = trace.get_current_span(propagate.extract(linked)) if linked else None
        links = [trace.Link(other.get_span_context())] if other else None
        span = self._tracer.start_span(str(route), attributes=names, links=links)
        if span.is_recording():
            end = partial(_end, span, task, observer, monotonic(), time.time_ns())
            call.add_done_callback(end)
        headers: dict[str, str] = {}
        propagate.inject(headers, trace.set_span_in_context(span, context.get_current()))
        return headers


def _end(
    span: trace.Span,
    task: Task,
    observer: Observer,
    called_at: float,
    called_at_ns: int,
    call: AnyFuture,
) -> None:
    began_at = worker.began_at(task) if (worker := task.worker) else observer.began_at
    queued_s = max((began_at or monotonic()) - called_at, 0.0)
    span.set_attributes({"yatta.queue_ms": queued_s * 1000, "yatta.attempt": task.attempt})
    if began_at is not None:
        span.add_event("began", timestamp=called_at_ns + int(queued_s * 1e9))
    if call.cancelled():
        span.set_attribute("yatta.cancelled", True)
    elif (error := call.exception()) is not None:
        # Only the type is recorded, because the message may hold a user's data.
        span.set_attribute("error.type", type(error).__qualname__)
        span.set_status(trace.StatusCode.ERROR)
    span.end()
