"""The options of one call, as `Intake.admit` takes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from yatta._core.policy import FROM_CALL, Timing
from yatta._wire.values import Packed

OnProgress = Callable[[Any, Any], object]


class ItemSink(Protocol):
    """The reader's end of a stream. The underscores keep these from the user who holds it."""

    def _put(self, packed: Packed) -> None: ...
    def _wake(self) -> None: ...


class JobAttempt(NamedTuple):
    job_id: str
    number: int
    max_company: int | None  # if it is suspected of a crash: the most calls in its worker
    on_release: Callable[[], None]  # a worker has let go of it
    enqueuer_trace: dict[str, str] | None  # that span's W3C headers


class Options:
    """None means that the subsystem's policy applies. They never change once they are in use."""

    def __init__(
        self,
        timeout_ms: float | None = None,
        retries: int | None = None,
        slot: int | None = None,
        on_progress: OnProgress | None = None,
        priority: int | None = None,
        queue_timeout_ms: float | None = None,
        stream: ItemSink | None = None,
        timing: Timing = FROM_CALL,
        is_chunk: bool = False,
        is_counted: bool = False,
        job: JobAttempt | None = None,
    ) -> None:
        self.timeout_ms, self.queue_timeout_ms, self.timing = timeout_ms, queue_timeout_ms, timing
        self.retries, self.priority = retries, priority
        self.slot = slot  # any number: it is taken modulo the pool's size
        self.on_progress, self.stream, self.is_chunk, self.job = on_progress, stream, is_chunk, job
        self.is_counted = is_counted  # it has been found room already, as in a broadcast

    def replace(self, **changes: Any) -> Options:
        copy = Options(
            self.timeout_ms, self.retries, self.slot, self.on_progress, self.priority,
            self.queue_timeout_ms, self.stream, self.timing, self.is_chunk, self.is_counted,
            self.job,
        )  # fmt: skip
        for name, value in changes.items():
            setattr(copy, name, value)
        return copy


DEFAULTS = Options()
