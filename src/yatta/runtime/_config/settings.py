"""A runtime's options. Each stands here once, with its default and its check."""

from __future__ import annotations

from collections.abc import Container, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, fields
from typing import Any, get_args

from yatta import _checks as check
from yatta._core.policy import OnCrash, OnTimeout, Order, Policy
from yatta._cores import our_cores, our_memory_bytes
from yatta._launch.interface import LauncherChoice
from yatta._options import check_options, option
from yatta.runtime._config.subsystem import Subsystem


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """As they are given to `create_runtime`."""

    subsystems: Iterable[Subsystem] = ()
    cpu_workers: int | None = option(None, check.count, 0)
    io_workers: int | None = option(None, check.count, 0)
    io_concurrency: int = option(500, check.count, 1, check.MAX_CONCURRENCY)
    task_timeout_ms: float = option(30_000, check.duration)
    on_timeout: OnTimeout = option("interrupt", check.choice, get_args(OnTimeout))
    on_cancel: OnTimeout | None = option(None, check.choice, get_args(OnTimeout))
    kill_grace_ms: float = option(500, check.duration)
    on_crash: OnCrash = option("reject", check.choice, get_args(OnCrash))
    mount_timeout_ms: float = option(60_000, check.positive_duration)
    drain_timeout_ms: float = option(10_000, check.duration)
    order: Order = option("adaptive", check.choice, get_args(Order))
    queue_timeout_ms: float | None = option(None, check.duration)
    max_queue: int = option(100_000, check.count, 1)
    max_queue_mb: float | None = option(None, check.megabytes)
    max_payload_bytes: int = option(2**30, check.count, 1)
    max_tasks_per_worker: int | None = option(None, check.count, 1)
    max_worker_memory_mb: int | None = option(None, check.count, 1)
    hard_memory_limit_mb: int | None = option(None, check.count, 1)
    preload: Iterable[str] = ()
    context: Iterable[ContextVar[Any]] = ()
    tracing: bool = option(False, check.flag)
    launcher: LauncherChoice | None = None


@dataclass(frozen=True, kw_only=True)
class Settings(RuntimeOptions):
    """The same, checked, and with the defaults that depend on the machine filled in."""

    subsystems: tuple[Subsystem, ...]
    cpu_workers: int
    io_workers: int
    max_queue_mb: float
    preload: tuple[str, ...]
    context: tuple[ContextVar[Any], ...]
    initializer: bytes | None = None  # an `Executor`'s, pickled
    unmounted: tuple[Subsystem, ...] = ()  # left to other hosts; jobs can still be made for them
    inline: bool = False  # one worker a pool, and no deadlines, which a breakpoint would miss

    @classmethod
    def of(cls, options: RuntimeOptions) -> Settings:
        check_options(options)
        cores = our_cores()
        values: dict[str, Any] = {
            "cpu_workers": cores,
            "io_workers": max(1, cores // 4),
            "max_queue_mb": our_memory_bytes() / 2 / 2**20,
        }
        values |= {name: value for name, value in vars(options).items() if value is not None}
        for name in "subsystems", "preload", "context":
            values[name] = check.several(name, getattr(options, name))
        # Compiled code holds it in a machine word, and no value could be larger.
        values["max_payload_bytes"] = min(options.max_payload_bytes, 2**62)
        return cls(**values)

    def __post_init__(self) -> None:
        for name in self.preload:
            if not (isinstance(name, str) and all(map(str.isidentifier, name.split(".")))):
                raise ValueError(f"preload must hold the dotted names of modules, not {name!r}")
        for variable in self.context:
            if not isinstance(variable, ContextVar):
                raise TypeError(f"context must hold ContextVars, not {variable!r}")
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
        values: dict[str, Any] = {"timeout_ms": self.task_timeout_ms}
        for each in fields(Policy):
            # The runtime's own `max_queue` bounds all subsystems together.
            for source in (subsystem,) if each.name == "max_queue" else (self, subsystem):
                if (value := getattr(source, each.name, None)) is not None:
                    values[each.name] = value
        return Policy(**values)
