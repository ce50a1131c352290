"""What `yatta serve` and the middleware tell each other, by way of the lifespan's `state`."""

from __future__ import annotations

from dataclasses import dataclass, field

from yatta.runtime import Runtime

STATE_KEY = "yatta.service"


@dataclass
class Service:
    stopping: bool = False  # the whole service is; a member that only retires stays ready
    drain_until: float | None = None  # on the monotonic clock
    runtimes: list[Runtime] = field(default_factory=list)
