"""The descriptions that a worker is sent."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from yatta._wire.values import Bare, Packed

# What the host's script is called inside a worker, so that its `__main__` guard holds. It is
# the name that `multiprocessing` uses, so that either kind of pool can be nested in the other.
SCRIPT_MODULE = "__mp_main__"

# The graph id, the handler's name, and the pickled function unless it is to be found by name.
Target = tuple[str, str, bytes | None]


class Extras(NamedTuple):
    """What few tasks need, so that the rest pay nothing for it."""

    streams: bool
    reports_progress: bool
    context: bytes | None  # a pickled list of (module, name, value), one for each `ContextVar`
    trace: dict[str, str] | None  # the caller's span, as W3C headers


# The task's id, its target, its arguments, its deadline, its attempt.
Request = tuple[int, Target, Bare | Packed, float | None, int, Extras | None]
Levels = tuple[int, dict[str, int]]  # what `logging.disable` was given, and each logger's level


@dataclass(frozen=True, slots=True)
class Script:
    """The host's `__main__`."""

    file: str
    package: str | None


@dataclass(frozen=True)
class WorkerNeeds:
    """What the workers of one pool must have."""

    env: Mapping[str, str] = field(default_factory=dict)
    resources: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class WorkerSpec:
    worker_id: str
    concurrency: int | None  # None for a one-task worker
    max_payload_bytes: int
    max_memory_bytes: int | None
    argv: list[str]
    script: Script | None


@dataclass(frozen=True, slots=True)
class MountSpec:
    graph_id: str
    module: str | None = None  # None for a pool's loose functions
    file: str | None = None  # only for a module that cannot be imported by its name
    setup: str | None = None
    teardown: str | None = None
    preload: tuple[str, ...] = ()
    initializer: bytes | None = None  # a pickled callable, in place of `setup`
