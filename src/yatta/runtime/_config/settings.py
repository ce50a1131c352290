"""A runtime's options, checked."""

from __future__ import annotations

from collections.abc import Container
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from typing import Any, get_args

from yatta import _checks as check
from yatta._core.task import OnCrash, OnTimeout, Order, Policy
from yatta._launch.interface import LauncherChoice
from yatta.runtime._config.subsystem import Subsystem


@dataclass(frozen=True, kw_only=True)
class Settings:
    subsystems: tuple[Subsystem, ...]
    cpu_workers: int
    io_workers: int
    io_concurrency: int
    task_timeout_ms: float
    on_timeout: OnTimeout
    on_cancel: OnTimeout | None
    kill_grace_ms: float
    on_crash: OnCrash
    mount_timeout_ms: float
    drain_timeout_ms: float
    order: Order
    queue_timeout_ms: float | None
    max_queue: int
    max_queue_mb: float
    max_payload_bytes: int
    max_tasks_per_worker: int | None
    max_worker_memory_mb: int | None
    hard_memory_limit_mb: int | None
    preload: tuple[str, ...]
    context: tuple[ContextVar[Any], ...]
    tracing: bool
    launcher: LauncherChoice | None
    # These two are not options of `create_runtime`.
    initializer: bytes | None = None  # an `Executor`'s, pickled
    inline: bool = False  # one worker a pool, and no deadlines, which a breakpoint would miss

    def __post_init__(self) -> None:
        check.count("cpu_workers", self.cpu_workers, 0)
        check.count("io_workers", self.io_workers, 0)
        check.count("io_concurrency", self.io_concurrency, 1, check.MAX_CONCURRENCY)
        check.duration("task_timeout_ms", self.task_timeout_ms)
        check.choice("on_timeout", self.on_timeout, get_args(OnTimeout))
        if self.on_cancel is not None:
            check.choice("on_cancel", self.on_cancel, get_args(OnTimeout))
        check.duration("kill_grace_ms", self.kill_grace_ms)
        check.choice("on_crash", self.on_crash, get_args(OnCrash))
        check.duration("mount_timeout_ms", self.mount_timeout_ms, zero=False)
        check.duration("drain_timeout_ms", self.drain_timeout_ms)
        check.choice("order", self.order, get_args(Order))
        if self.queue_timeout_ms is not None:
            check.duration("queue_timeout_ms", self.queue_timeout_ms)
        check.count("max_queue", self.max_queue, 1)
        check.megabytes("max_queue_mb", self.max_queue_mb)
        if self.hard_memory_limit_mb is not None:
            check.count("hard_memory_limit_mb", self.hard_memory_limit_mb, 1)
        check.count("max_payload_bytes", self.max_payload_bytes, 1)
        if self.max_tasks_per_worker is not None:
            check.count("max_tasks_per_worker", self.max_tasks_per_worker, 1)
        if self.max_worker_memory_mb is not None:
            check.count("max_worker_memory_mb", self.max_worker_memory_mb, 1)
        for name in self.preload:
            if not (isinstance(name, str) and all(map(str.isidentifier, name.split(".")))):
                raise ValueError(f"preload must hold the dotted names of modules, not {name!r}")
        for variable in self.context:
            if not isinstance(variable, ContextVar):
                raise TypeError(f"context must hold ContextVars, not {variable!r}")
        check.flag("tracing", self.tracing)
        if not isinstance(self.launcher, LauncherChoice | None):
            raise TypeError(f"launcher must be a yatta.ray.Launcher or None, not {self.launcher!r}")
        names: set[str] = set()
        for subsystem in self.subsystems:
            self.check_subsystem(subsystem, names)
            names.add(subsystem.name)

    def check_subsystem(self, subsystem: Subsystem, taken: Container[str]) -> None:
        if not isinstance(subsystem, Subsystem):
            raise TypeError(f"subsystems are made by define_subsystem(), and {subsystem!r} was not")
        if subsystem.name in taken:
            raise ValueError(f"There is already a subsystem named {subsystem.name!r}")
        if subsystem.resources and self.launcher is None:
            raise ValueError(
                f"The subsystem {subsystem.name!r} asks for resources, which only a cluster can "
                "grant. Pass launcher=yatta.ray.Launcher(...), or leave them out"
            )
        if {"cpu": self.cpu_workers, "io": self.io_workers}.get(subsystem.workload) == 0:
            raise ValueError(
                f"The subsystem {subsystem.name!r} has workload={subsystem.workload!r}, "
                f"but this runtime has {subsystem.workload}_workers=0"
            )

    def policy(self, subsystem: Subsystem | None = None) -> Policy:
        """The runtime's policy, overridden by whatever the subsystem sets."""
        policy = Policy(
            self.task_timeout_ms,
            self.on_timeout,
            self.kill_grace_ms,
            self.on_crash,
            self.order,
            self.queue_timeout_ms or 0,
            on_cancel=self.on_cancel,
        )
        own = {each.name: getattr(subsystem, each.name, None) for each in fields(Policy)}
        return replace(policy, **{name: value for name, value in own.items() if value is not None})
