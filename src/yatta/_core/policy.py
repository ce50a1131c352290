"""The options that the core acts on."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

OnTimeout = Literal["interrupt", "kill", "abandon"]
OnCrash = Literal["reject", "requeue"]
Order = Literal["adaptive", "fifo"]
Role = Literal["cpu-pool", "io-pool", "dedicated"]

# The most work that a one-task worker is sent before it needs it. This much hides a round trip.
PREFETCH_S = 0.002
MAX_RETRIES = 2**30  # as good as no limit, and it fits in a machine word


@dataclass(frozen=True, slots=True)
class Policy:
    """A subsystem's options, with the runtime's filled in where it has none of its own."""

    timeout_ms: float = 30_000
    on_timeout: OnTimeout = "interrupt"
    kill_grace_ms: float = 500
    on_crash: OnCrash = "reject"
    order: Order = "adaptive"
    queue_timeout_ms: float = 0
    priority: int = 0
    max_queue: int | None = None
    on_cancel: OnTimeout | None = None  # None means as `on_timeout`
    retries: int = 0
    max_concurrency: int = 2**30


@dataclass(frozen=True, slots=True, eq=False)
class Batching:
    """The options of a batched handler. Calls batch together if they have the very same object."""

    max_size: int
    linger_ms: float
    split_on_failure: bool


Handlers = dict[str, Batching | None]  # by name


class Timing(Enum):
    """When a task's deadline starts to run."""

    FROM_CALL = auto()
    # For the items of a `map`, which are a series: from when it is sent to a worker. In the queue
    # it expires only if its series stops moving.
    IN_SERIES = auto()
    # From when it is sent to a worker. It never expires in the queue.
    FROM_SEND = auto()


FROM_CALL, IN_SERIES, FROM_SEND = Timing
