"""The description of a subsystem: a module of handlers, and how they are to be run."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from types import MappingProxyType, ModuleType
from typing import Literal, Never, get_args

from yatta import _checks as check
from yatta._core.task import OnCrash, OnTimeout, Order

Workload = Literal["cpu", "io", "dedicated"]
Entrypoint = str | os.PathLike[str] | ModuleType
Env = Mapping[str, str] | Sequence[Mapping[str, str]]  # for all workers, or one for each


@dataclass(frozen=True, kw_only=True)
class Subsystem:
    """Made by `define_subsystem`. It holds no state, so any number of runtimes can mount it."""

    name: str
    entrypoint: Entrypoint
    workload: Workload
    workers: int
    concurrency: int
    exclusive: bool
    env: Env = field(repr=False, hash=False)  # it may hold secrets
    resources: Mapping[str, float] = field(hash=False)
    max_tasks_per_worker: int | None
    hard_memory_limit_mb: int | None
    timeout_ms: float | None
    on_timeout: OnTimeout | None
    on_cancel: OnTimeout | None
    kill_grace_ms: float | None
    on_crash: OnCrash | None
    retries: int
    max_concurrency: int | None
    priority: int
    order: Order | None
    queue_timeout_ms: float | None
    max_queue: int | None
    setup: str | None
    teardown: str | None

    def _env_of(self, index: int) -> Mapping[str, str]:
        return self.env if isinstance(self.env, Mapping) else self.env[index]


def define_subsystem(
    name: str,
    entrypoint: Entrypoint,
    *,
    workload: Workload = "cpu",
    workers: int = 1,
    concurrency: int = 1,
    exclusive: bool = False,
    env: Env | None = None,
    resources: Mapping[str, float] | None = None,
    max_tasks_per_worker: int | None = None,
    hard_memory_limit_mb: int | None = None,
    timeout_ms: float | None = None,
    on_timeout: OnTimeout | None = None,
    on_cancel: OnTimeout | None = None,
    kill_grace_ms: float | None = None,
    on_crash: OnCrash | None = None,
    retries: int = 0,
    max_concurrency: int | None = None,
    priority: int = 0,
    order: Order | None = None,
    queue_timeout_ms: float | None = None,
    max_queue: int | None = None,
    setup: str | None = None,
    teardown: str | None = None,
    **unknown: Never,
) -> Subsystem:
    """Describe a module of handlers. Nothing is imported until a runtime mounts it.

    `entrypoint` is a dotted module name, a module, or the path of a file. `workers`, `concurrency`,
    `exclusive`, `env`, `resources`, `max_tasks_per_worker` and `hard_memory_limit_mb` are for
    `workload="dedicated"`. What is left as None is inherited from the runtime.
    """
    check.no_others("define_subsystem", {**unknown}, [each.name for each in fields(Subsystem)])
    check.text("name", name, "the subsystem's name")
    if name in ("cpu-pool", "io-pool"):
        raise ValueError(f"name cannot be {name!r}: that is a pool's own graph id")
    if not isinstance(entrypoint, os.PathLike | ModuleType):
        check.text("entrypoint", entrypoint, "a module, its dotted name or its path")
    check.choice("workload", workload, get_args(Workload))
    check.count("workers", workers, 1)
    check.count("concurrency", concurrency, 1, check.MAX_CONCURRENCY)
    check.count("retries", retries, 0)
    if timeout_ms is not None:
        check.duration("timeout_ms", timeout_ms)
    if on_timeout is not None:
        check.choice("on_timeout", on_timeout, get_args(OnTimeout))
    if on_cancel is not None:
        check.choice("on_cancel", on_cancel, get_args(OnTimeout))
    check.flag("exclusive", exclusive)
    if kill_grace_ms is not None:
        check.duration("kill_grace_ms", kill_grace_ms)
    if on_crash is not None:
        check.choice("on_crash", on_crash, get_args(OnCrash))
    check.priority(priority)
    if order is not None:
        check.choice("order", order, get_args(Order))
    if queue_timeout_ms is not None:
        check.duration("queue_timeout_ms", queue_timeout_ms)
    for option, limit in (
        ("max_concurrency", max_concurrency),
        ("max_queue", max_queue),
        ("max_tasks_per_worker", max_tasks_per_worker),
        ("hard_memory_limit_mb", hard_memory_limit_mb),
    ):
        if limit is not None:
            check.count(option, limit, 1)
    for option, hook in (("setup", setup), ("teardown", teardown)):
        if hook is not None:
            check.text(option, hook, "the name of a function in the module")
    dedicated_only = {
        "workers": workers != 1,
        "concurrency": concurrency != 1,
        "exclusive": exclusive,
        "env": bool(env),
        "resources": bool(resources),
        "max_tasks_per_worker": max_tasks_per_worker is not None,
        "hard_memory_limit_mb": hard_memory_limit_mb is not None,
    }
    for option, given in dedicated_only.items():
        if given and workload != "dedicated":
            raise ValueError(
                f'{option} needs workload="dedicated", because {workload} workers are shared'
            )
    return Subsystem(
        name=name,
        entrypoint=entrypoint,
        workload=workload,
        workers=workers,
        concurrency=concurrency,
        exclusive=exclusive,
        env=_checked_envs({} if env is None else env, workers),
        resources=_checked_resources({} if resources is None else resources),
        max_tasks_per_worker=max_tasks_per_worker,
        timeout_ms=timeout_ms,
        on_timeout=on_timeout,
        on_cancel=on_cancel,
        kill_grace_ms=kill_grace_ms,
        on_crash=on_crash,
        retries=retries,
        max_concurrency=max_concurrency,
        priority=priority,
        order=order,
        queue_timeout_ms=queue_timeout_ms,
        max_queue=max_queue,
        hard_memory_limit_mb=hard_memory_limit_mb,
        setup=setup,
        teardown=teardown,
    )


def _checked_envs(env: Env, workers: int) -> Env:
    if isinstance(env, Mapping) or not isinstance(env, list | tuple):
        return _checked_env(env)
    if len(env) != workers:
        raise ValueError(f"env lists {len(env)} mappings, and needs one for each of {workers=}")
    return tuple(map(_checked_env, env))


def _checked_env(env: object) -> Mapping[str, str]:
    if not isinstance(env, Mapping):
        raise TypeError(f"env must be a mapping of strings to strings, not {type(env).__name__}")
    for name, value in env.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"env must map strings to strings, and its entry {name!r} does not")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"env entry {name!r} needs a name without '=', and no NUL character")
    return MappingProxyType(dict(env))


def _checked_resources(resources: Mapping[str, float]) -> Mapping[str, float]:
    if not isinstance(resources, Mapping) or not all(
        isinstance(name, str) and type(amount) in (int, float) and 0 < amount < math.inf
        for name, amount in resources.items()
    ):
        raise ValueError(f"resources must map names to amounts above 0, not {resources!r}")
    return MappingProxyType(dict(resources))
