"""Runs the core on an event loop. It is the core's `Environment`: its timer, launcher and log."""

from __future__ import annotations

import asyncio
import logging
import pickle
import sys
from collections.abc import Callable
from dataclasses import astuple, replace
from math import inf
from time import time
from weakref import WeakKeyDictionary

from yatta._clock import monotonic
from yatta._core.core import Core
from yatta._core.interface import WorkerIncident
from yatta._core.model import Pool, Worker
from yatta._launch.interface import WorkerLauncher
from yatta._wire import frames
from yatta._wire.framing import encode
from yatta._wire.specs import Script, WorkerInfo, WorkerSpec
from yatta.runtime._config.settings import Settings
from yatta.runtime._observe.report import History, Incident
from yatta.runtime._run.link import WorkerLink
from yatta.runtime._run.pins import PinLog

_log = logging.getLogger("yatta")
_log.addHandler(logging.NullHandler())

_TIMER_GRAIN_S = 0.001  # added to each delay, because uvloop rounds to this and would wake us early
_LATE_S = 0.005  # a timer that is later than this shows that the loop was blocked


class Driver:
    def __init__(
        self,
        settings: Settings,
        launcher: WorkerLauncher,
        script: Script | None,
        history: History,
        on_worker_gone: Callable[[], None],
    ) -> None:
        self.core = Core(
            self,
            max_queue=settings.max_queue,
            max_queue_bytes=settings.max_queue_mb * 2**20,
            mount_timeout_s=settings.mount_timeout_ms / 1000,
            drain_timeout_s=settings.drain_timeout_ms / 1000,
        )
        self.idle_waiters: set[asyncio.Future[None]] = set()
        self._loop = asyncio.get_running_loop()
        self._settings = settings
        self._launcher = launcher
        self._script = script and replace(script, file=launcher.locate(script.file))
        self._incidents = history.incidents
        self._argv = list(sys.argv)
        self._on_worker_gone = on_worker_gone
        self._pins: WeakKeyDictionary[Pool, PinLog] = WeakKeyDictionary()
        self._timer: asyncio.TimerHandle | None = None
        self._late_at = inf
        self._polling = False

    def spawn(self, worker: Worker) -> WorkerLink:
        pool = worker.pool
        pins = self._pins.setdefault(pool, PinLog())
        link = WorkerLink(self.core, worker, pins, self._dispatch, self._on_worker_gone)
        link.process = self._launcher.spawn(worker.slot.needs, link, worker.slot)
        memory_mb = self._settings.max_worker_memory_mb
        spec = WorkerSpec(
            WorkerInfo(worker.id, worker.slot.index, pool.role),
            pool.concurrency if pool.multitask else None,
            self._settings.max_payload_bytes,
            memory_mb and memory_mb * 2**20,
            self._argv,
            self._script,
        )
        link.process.send(encode(frames.HELLO, pickle.dumps(spec)))
        return link

    def wake_at(self, when: float) -> None:
        self.stop_timer()
        self._late_at = when + _LATE_S
        self._timer = self._loop.call_later(when - monotonic() + _TIMER_GRAIN_S, self._tick)

    def defer(self) -> None:
        self._loop.call_soon(self._dispatch)

    def idle(self) -> None:
        while self.idle_waiters:
            self.idle_waiters.pop().set_result(None)

    def report(self, incident: WorkerIncident) -> None:
        self._incidents.append(Incident(time(), *astuple(incident)))
        cause = incident.cause.replace("\r", "\\r").replace("\n", "\\n")
        _log.warning(
            "%s%s",
            cause,
            f"\n{incident.stack}" if incident.stack else "",
            extra={"event": incident.kind},
        )

    def stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _tick(self) -> None:
        self._catch_up()
        self._late_at = inf
        self.core.tick(monotonic())

    def _dispatch(self) -> None:
        if not self._polling:
            now = monotonic()
            if now > self._late_at:
                self._catch_up()
            self.core.dispatch(now)

    def _catch_up(self) -> None:
        """After a blocked loop, read the workers' replies first, so that none seems overdue."""
        if monotonic() > self._late_at:
            self._late_at, self._polling = inf, True
            try:
                for worker in [each for pool in self.core.pools for each in pool.workers]:
                    worker.link.poll()
            finally:
                self._polling = False
