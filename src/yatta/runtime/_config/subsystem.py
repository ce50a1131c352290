"""The description of a subsystem: a module of handlers, and how they are to be run."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from types import MappingProxyType, ModuleType
from typing import Literal, get_args

from yatta import _checks as check
from yatta._core.policy import OnCrash, OnTimeout, Order
from yatta._options import check_options, option, takes

Workload = Literal["cpu", "io", "dedicated"]
Entrypoint = str | os.PathLike[str] | ModuleType
Env = Mapping[str, str] | Sequence[Mapping[str, str]]  # for all workers, or one for each

_HOOK = "the name of a function in the module"
_DEDICATED_ONLY = {
    "workers", "concurrency", "exclusive", "env", "resources", "max_tasks_per_worker",
    "hard_memory_limit_mb",
}  # fmt: skip


@dataclass(frozen=True)
class Subsystem:
    """Made by `define_subsystem`. It holds no state, so any number of runtimes can mount it."""

    name: str
    entrypoint: Entrypoint
    _: KW_ONLY
    workload: Workload = option("cpu", check.choice, get_args(Workload))
    workers: int = option(1, check.count, 1)
    concurrency: int = option(1, check.count, 1, check.MAX_CONCURRENCY)
    exclusive: bool = option(False, check.flag)
    env: Env | None = field(default=None, repr=False, hash=False)  # it may hold secrets
    resources: Mapping[str, float] | None = field(default=None, hash=False)
    max_tasks_per_worker: int | None = option(None, check.count, 1)
    hard_memory_limit_mb: int | None = option(None, check.count, 1)
    timeout_ms: float | None = option(None, check.duration)
    on_timeout: OnTimeout | None = option(None, check.choice, get_args(OnTimeout))
    on_cancel: OnTimeout | None = option(None, check.choice, get_args(OnTimeout))
    kill_grace_ms: float | None = option(None, check.duration)
    on_crash: OnCrash | None = option(None, check.choice, get_args(OnCrash))
    retries: int = option(0, check.count, 0)
    max_concurrency: int | None = option(None, check.count, 1)
    priority: int = option(0, check.priority)
    order: Order | None = option(None, check.choice, get_args(Order))
    queue_timeout_ms: float | None = option(None, check.duration)
    max_queue: int | None = option(None, check.count, 1)
    setup: str | None = option(None, check.text, _HOOK)
    teardown: str | None = option(None, check.text, _HOOK)

    def _env_of(self, index: int) -> Mapping[str, str]:
        return self.env[index] if isinstance(self.env, Sequence) else self.env or {}


@takes(Subsystem)
def define_subsystem(given: Subsystem) -> Subsystem:
    """Describe a module of handlers. Nothing is imported until a runtime mounts it.

    `entrypoint` is a dotted module name, a module, or the path of a file. `workers`, `concurrency`,
    `exclusive`, `env`, `resources`, `max_tasks_per_worker` and `hard_memory_limit_mb` are for
    `workload="dedicated"`. What is left as None is inherited from the runtime.
    """
    check.text("name", given.name, "the subsystem's name")
    if given.name in ("cpu-pool", "io-pool"):
        raise ValueError(f"name cannot be {given.name!r}: that is a pool's own graph id")
    if not isinstance(given.entrypoint, os.PathLike | ModuleType):
        check.text("entrypoint", given.entrypoint, "a module, its dotted name or its path")
    check_options(given)
    for each in fields(given) if given.workload != "dedicated" else ():
        if each.name in _DEDICATED_ONLY and getattr(given, each.name) not in (each.default, {}, []):
            raise ValueError(
                f'{each.name} needs workload="dedicated", '
                f"because {given.workload} workers are shared"
            )
    env = _checked_envs({} if given.env is None else given.env, given.workers)
    resources = _checked_resources({} if given.resources is None else given.resources)
    return replace(given, env=env, resources=resources)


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
