"""What the host sends to a worker: its settings, the subsystems to mount, and task requests."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from yatta._wire.values import Packed

# The module name of the host's script inside a worker. It is not "__main__", so the code under the
# script's `__main__` guard does not run there. It is the name that `multiprocessing` uses, so that
# either kind of pool can be nested in the other.
SCRIPT_MODULE = "__mp_main__"

# A worker ignores SIGTERM, unless its host has first asked it to interrupt the task with this id.
TERMINATE_ID = 2**64 - 1

# The function that a task calls. It is a plain tuple, which is much cheaper to send than a class.
Target = tuple[str, str, bytes | None]


class TargetView(NamedTuple):
    """A `Target`'s fields by name, for code off the per-task path: `TargetView(*target)`."""

    graph_id: str
    handler: str
    pickled_function: bytes | None  # None if the worker is to look the handler up by name


# One call of a batch: its arguments, and whether it is a job.
Member = tuple[Packed, bool]


# What a job's attempt answers with: its result, as JSON; or that and its types; or None, and why it
# cannot be stored; or the milliseconds that it asks to wait; or what a workflow waits for.
JobReply = str | tuple[str | None, str] | float | dict[str, Any]

# A subsystem, as far as is needed to find its handlers: its name, its module, and its two hooks.
Entrypoint = tuple[str, str | None, str | None, str | None]


class Extras(NamedTuple):
    """The parts of a request that few tasks need. Other tasks have None, and pay nothing."""

    streams: bool = False
    is_chunk: bool = False  # the last argument is a list, for each item of which to make the call
    reports_progress: bool = False
    context: bytes | None = None  # a pickled list of (module, name, value), for each `ContextVar`
    trace: dict[str, str] | None = None  # the caller's span, as W3C headers
    job: tuple[str, int] | None = None  # its id and attempt; its arguments and result are JSON
    members: list[Member] | None = None  # of a batch, whose request has no arguments of its own


# One task for a worker to run. It is a plain tuple because one is built for every task.
Request = tuple[int, Target, Packed, float | None, int, Extras | None]


class RequestView(NamedTuple):
    """A `Request`'s fields by name, for code off the per-task path: `RequestView(*request)`."""

    task_id: int
    target: Target
    payload: Packed  # the arguments
    deadline: float | None  # on the monotonic clock
    attempt: int  # counts from 1
    extras: Extras | None


# The host's log levels: the level that `logging.disable` was given, and each logger's own by name.
Levels = tuple[int, dict[str, int]]


@dataclass(frozen=True, slots=True)
class Script:
    """Where to find the host's `__main__` module."""

    file: str
    package: str | None
    is_zipped: bool = False  # the path leads into an archive, as a zipapp's does


class Lineage(NamedTuple):
    """What `multiprocessing` says of a worker and its parent."""

    number: int  # a host counts all the workers that it ever starts, from 1
    host_pid: int
    host_name: str


_worker_numbers = itertools.count(1)


def _next_lineage() -> Lineage:
    process = sys.modules.get("multiprocessing.process")
    name = process.current_process().name if process else "MainProcess"
    return Lineage(next(_worker_numbers), os.getpid(), name)


class Inheritance(NamedTuple):
    """The host's descriptors that a fork server keeps open for its workers."""

    descriptors: tuple[int, ...] = ()
    initializer: int | None = None  # the one among them that holds an executor's large `initargs`
    resource_tracker: int | None = None  # the one that leads to `multiprocessing`'s tracker


@dataclass(frozen=True)
class WorkerNeeds:
    """What a launcher must give a pool's workers, and hold them to."""

    env: Mapping[str, str] = field(default_factory=dict)
    resources: Mapping[str, float] = field(default_factory=dict)
    hard_memory_limit_mb: int | None = None
    is_exclusive: bool = False  # it may start only when the last worker of its slot has exited
    has_live_stacks: bool = False  # whether it keeps a thread that can say where its tasks are


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """What `current_worker()` says. A worker's successor has the same."""

    id: str
    index: int  # its place in its pool, from 0
    role: Literal["cpu-pool", "io-pool", "dedicated"]


@dataclass(frozen=True, slots=True)
class WorkerSpec:
    """A worker's settings, which it receives in its first frame."""

    worker: WorkerInfo
    concurrency: int | None  # None for a one-task worker
    max_payload_bytes: int
    max_memory_bytes: int | None
    argv: list[str]
    script: Script | None
    lineage: Lineage = field(default_factory=_next_lineage)


@dataclass(frozen=True, slots=True)
class MountSpec:
    """How a worker imports one subsystem, and which hooks it calls."""

    graph_id: str
    module: str | None = None  # None for a pool's default subsystem, which has no module
    file: str | None = None  # only for a module that cannot be imported by its name
    setup: str | None = None
    teardown: str | None = None
    preload: tuple[str, ...] = ()
    initializer: bytes | None = None  # a pickled callable, in place of `setup`


class MountRequest(NamedTuple):
    spec: MountSpec
    is_first: bool  # no worker has mounted this registration yet, so its code comes from disk
    # The modules that mounting this entrypoint has imported before, in the order in which their
    # imports ended. The worker imports them anew if its own copies are out of date.
    modules: dict[str, None]


class ModuleCode(NamedTuple):
    """One of the app's modules, as a worker first imported it."""

    name: str
    file: str
    code: bytes  # marshalled
