"""Runs workers on this machine."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Hashable
from contextlib import suppress
from weakref import WeakSet

from yatta._launch.interface import Needs, Origin, Process, Watcher
from yatta._launch.process import LocalProcess, Stillborn
from yatta._launch.template import Template

# Each of these libraries would otherwise start a thread for every core, in every worker.
_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)

Env = frozenset[tuple[str, str]]


class LocalLauncher:
    """Keeps a template for each `env`, since an environment must precede every import."""

    def __init__(self, origin: Origin) -> None:
        self._loop = asyncio.get_running_loop()
        self._origin = origin
        self._environ = dict(os.environ)
        self._current: dict[Env, Template] = {}
        self._unreaped: set[Template] = set()
        self._processes: WeakSet[LocalProcess] = WeakSet()

    async def start(self) -> None:
        pass

    def locate(self, file: str) -> str:
        return file

    def spawn(self, needs: Needs, watcher: Watcher, slot: Hashable) -> Process:
        try:
            template = self._template(frozenset(needs.env.items()))
            process = LocalProcess(self._loop, watcher, self._origin.max_body_bytes)
        except Exception as error:  # whatever it is, the core must hear of it as an exit
            return Stillborn(self._loop, watcher, error)
        self._processes.add(process)
        template.fork(process)
        return process

    async def close(self) -> None:
        templates, self._current = list(self._current.values()), {}
        for template in templates:
            template.close()
        if self._unreaped:
            await asyncio.wait([template.reaped for template in self._unreaped])

    def abandon(self) -> None:
        for process in self._processes:
            process.abandon()
        for template in self._unreaped:
            template.abandon()

    def _template(self, key: Env) -> Template:
        if key not in self._current:
            env = self._environ | dict(key)
            threads = env.get("OMP_NUM_THREADS", "1").partition(",")[0]
            env = dict.fromkeys(_THREAD_LIMITS, threads) | env
            template = Template(self._loop, self._origin, env, self._review)
            self._current[key] = template
            self._unreaped.add(template)
            template.reaped.add_done_callback(lambda _: self._unreaped.discard(template))
        return self._current[key]

    def _review(self, template: Template) -> None:
        key = next((key for key, each in self._current.items() if each is template), None)
        if key is None:
            return
        if template.closed:
            del self._current[key]
            if template.proven and not key:
                with suppress(OSError):  # the next `spawn` tries again
                    self._template(key)
        elif key and template.unused:
            template.close()
