"""Keeps one member serving in each slot, and replaces them without closing a socket."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from yatta._admin.web import AdminServer
from yatta._platform import adopt_orphans
from yatta._server import reload
from yatta._server.child import Child
from yatta._server.logs import configure_logging, log_event
from yatta._server.plan import BOOT_FAILED, RETIRE, SIGNALS, STOP, Plan
from yatta._server.port import SharedPort, open_admin_port, url_of
from yatta._server.status import Status

_log = logging.getLogger("yatta.serve")

STEADY_S = 5.0  # a member that lived this long is replaced at once
FIRST_BACKOFF_S = 0.1
LONGEST_BACKOFF_S = 2.0
LONGEST_VACANCY_S = 10.0  # a slot with no member goes on queueing its share of connections
STRAGGLERS_S = 1.0
# A later boot has hung if it takes this many times as long as the first, and this long at least.
HUNG_BOOT_FACTOR = 10
HUNG_BOOT_S = 120.0


@dataclass(eq=False)
class MemberSlot:
    member: Child | None = None
    listener: socket.socket | None = None
    backoff_s: float = 0.0
    succession: asyncio.Task[bool] | None = None  # for a member that was told to end

    def close(self) -> None:
        if self.listener is not None:
            self.listener.close()
            self.listener = None

    def close_if_vacant(self) -> None:
        if self.member is None:
            self.close()


def serve(plan: Plan) -> int:
    """Run the service until it is told to stop. Returns the exit code."""
    configure_logging(plan.log_format)
    return asyncio.run(MemberSupervisor(plan).run())


class MemberSupervisor:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._port = SharedPort(plan.host, plan.port)
        self._slots = [MemberSlot() for _ in range(plan.processes)]
        self._children: dict[int, Child] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._stop = asyncio.Event()
        self._restart = asyncio.Event()
        self._exit_code = 0
        self._boot_limit_s: float | None = None
        self._status = Status(plan.app, self._port.url, self._children.values())

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        admin = self._open_admin()
        adopt_orphans()
        loop.add_signal_handler(signal.SIGCHLD, self._reap)
        loop.add_signal_handler(signal.SIGINT, self._stop.set)
        loop.add_signal_handler(signal.SIGTERM, self._stop.set)
        loop.add_signal_handler(signal.SIGHUP, self._restart.set)
        self._spawn(self._live())
        if self._plan.reload:
            self._spawn(reload.watch(self._restart.set))
        await self._stop.wait()
        await self._wind_down()
        if admin is not None:  # last, so that a drain can be watched
            await admin.close()
        # Closing the loop would restore the defaults, and a late signal must not end us.
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        for number in SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)
        return self._exit_code

    def _open_admin(self) -> AdminServer | None:
        if self._plan.admin_port is None:
            return None
        listener = open_admin_port(self._plan.admin_host, self._plan.admin_port)
        admin = AdminServer(listener, self._status.gather)
        admin.open()
        url = url_of(*listener.getsockname()[:2])
        log_event("admin", f"The status page is at {url}/", url=url)
        return admin

    async def _live(self) -> None:
        # One goes first, so that a broken app prints one traceback.
        first, *others = self._slots
        began = monotonic()
        if not (await self._fill(first) and all(await asyncio.gather(*map(self._fill, others)))):
            self._fail()
            return
        self._boot_limit_s = max(HUNG_BOOT_FACTOR * (monotonic() - began), HUNG_BOOT_S)
        self._status.state = "serving"
        app, url, count = self._plan.app, self._port.url, len(self._slots)
        log_event("serving", f"Serving {app} on {url} with {count} member(s).", url=url)
        rolling = None
        while await self._restart.wait():
            self._restart.clear()
            if rolling is not None:
                rolling.cancel()  # its successors would run code that is already out of date
            rolling = self._spawn(self._roll())

    async def _roll(self) -> None:
        log_event("restart_begun", "Rolling restart begun.")
        for slot in self._slots:
            if not await self._fill(slot):
                message = "Rolling restart abandoned: the members that are serving stay."
                log_event("restart_abandoned", message, level=logging.ERROR)
                return
        log_event("restart_complete", "Rolling restart complete.")

    async def _fill(self, slot: MemberSlot) -> bool:
        """Boot a member and, once it is ready, give it the slot. Says whether that worked."""
        ledger = self._status.ledger
        try:
            child = Child(self._plan, self._slots.index(slot), ledger, self._on_signalled)
        except OSError as error:
            _log.error("A member could not be started: %s", error)
            return False
        self._children[child.pid] = child
        try:
            if not (await asyncio.wait([child.booted], timeout=self._boot_limit_s))[0]:
                message = f"Member {child.pid} is not ready after {self._boot_limit_s:.0f} s."
                log_event("member_kill", message, level=logging.ERROR, member=child.pid)
                child.kill()
            if not await child.booted or child.exited.done():
                cause = f"{child.describe_exit()} before it was ready."
                ledger.note("failed_boot", child.pid, f"{cause} See the log.")
                if child.exited.result() != BOOT_FAILED:
                    log_event("failed_boot", cause, level=logging.ERROR, member=child.pid)
                return False
            old = slot.member
            if old is None or old.started_at < child.started_at:  # else a newer one won the race
                afresh = not any(each.listener for each in self._slots)
                slot.listener = slot.listener or self._port.open(afresh=afresh)
                slot.member = child
                child.serve(slot.listener)
                log_event("member_serving", f"Member {child.pid} is serving.", member=child.pid)
                if old is not None:
                    old.dismiss(RETIRE)
        except OSError as error:
            _log.error("The port could not be opened again: %s", error)
            return False
        finally:
            if not child.serving:
                child.kill()
        return True

    async def _revive(self, slot: MemberSlot) -> None:
        vacancy = asyncio.get_running_loop().call_later(LONGEST_VACANCY_S, slot.close_if_vacant)
        try:
            while slot.member is None:
                await asyncio.sleep(slot.backoff_s)
                slot.backoff_s = min(slot.backoff_s * 2 or FIRST_BACKOFF_S, LONGEST_BACKOFF_S)
                if slot.member is None and await self._fill(slot):
                    return
                if slot.member is None:
                    slot.close()
                    log_event("backoff", f"Trying again in {slot.backoff_s:g} s.")
        finally:
            vacancy.cancel()

    def _on_signalled(self, child: Child) -> None:
        slot = self._slots[child.slot]
        under_way = slot.succession is not None and not slot.succession.done()
        if slot.member is child and not (under_way or self._stop.is_set()):
            slot.succession = self._spawn(self._fill(slot))

    def _reap(self) -> bool:
        """Says whether any child is left. Strangers come to PID 1 too: they are only reaped."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._children.pop(ended[0], None):
                    child.reaped(ended[1])
                    self._on_exit(child)
        except ChildProcessError:
            return False
        return True

    def _on_exit(self, child: Child) -> None:
        if not child.serving:
            return  # whoever was waiting for it to boot says so
        slot, code = self._slots[child.slot], child.exited.result()
        needed = slot.member is child and not self._stop.is_set()
        message = f"{child.describe_exit()}.{' Replacing it.' if needed else ''}"
        level = logging.ERROR if needed or code else logging.INFO
        log_event("member_exit", message, level=level, member=child.pid, exit_code=code)
        if needed or code:
            self._status.ledger.note("member_exit", child.pid, f"{child.describe_exit()}.")
        if needed:
            slot.member = None
            if asyncio.get_running_loop().time() - child.started_at > STEADY_S:
                slot.backoff_s = 0.0
            self._spawn(self._revive(slot))

    async def _wind_down(self) -> None:
        self._status.state = "stopping"
        if not self._exit_code:
            log_event("stopping", "Stopping.")
        for task in self._tasks:
            task.cancel()
        # Members hold their own copies, so the port closes when the last of them stops accepting.
        self._port.close()
        for slot in self._slots:
            slot.close()
        for child in self._children.values():
            child.dismiss(STOP)
        await asyncio.gather(*(child.exited for child in self._children.values()))
        with suppress(TimeoutError):  # the workers of a member that was killed follow it shortly
            async with asyncio.timeout(STRAGGLERS_S):
                while self._reap():
                    await asyncio.sleep(0.005)
        if not self._exit_code:
            log_event("stopped", "Stopped.")

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            _log.error("The supervisor failed.", exc_info=task.exception())
            self._fail()

    def _fail(self) -> None:
        self._exit_code = 1
        self._stop.set()
