"""Keeps one member serving in each slot, and replaces them without closing a socket."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from yatta._platform import adopt_orphans
from yatta._server import reload
from yatta._server.admin import AdminServer
from yatta._server.config import RUNTIME_SHUTDOWN_S, ServeConfig
from yatta._server.descriptors import raise_descriptor_limit
from yatta._server.logs import configure_logging, log_event
from yatta._server.member_process import VERSION, MemberProcess
from yatta._server.port import SharedPort, address_of, open_admin_port, url_of
from yatta._server.protocol import (
    BOOT_FAILED,
    HAND_OVER,
    OTHER_VERSION,
    RETIRE,
    SIGNALS,
    STOP,
    installed_version,
)
from yatta._server.status import Status
from yatta._server.tls import load_tls

_log = logging.getLogger("yatta.serve")

# A member that dies after living this long is replaced at once, with no backoff.
BACKOFF_RESET_S = 5.0
FIRST_BACKOFF_S = 0.1
MAX_BACKOFF_S = 2.0
# A slot's socket is closed after this long with no member. While it is open, the kernel goes on
# queueing a share of the connections on it, and nobody answers them.
EMPTY_SLOT_TIMEOUT_S = 10.0
# At shutdown, how long to wait for processes that outlived their member.
ORPHAN_WAIT_S = 1.0
# A later boot counts as hung once it has taken HUNG_BOOT_FACTOR times as long as the first boot, or
# HUNG_BOOT_S if that is longer.
HUNG_BOOT_FACTOR = 10
HUNG_BOOT_S = 120.0


@dataclass(eq=False)
class MemberSlot:
    """A place for one serving member. Its socket and its backoff outlive each member."""

    member: MemberProcess | None = None
    listener: socket.socket | None = None
    backoff_s: float = 0.0
    # The task that boots a successor, after the member itself got SIGINT or SIGTERM.
    replacement: asyncio.Task[bool] | None = None
    respawning: asyncio.Task[None] | None = None
    is_exclusive: bool = False  # as its last member said
    booting: asyncio.Lock = field(default_factory=asyncio.Lock)  # only if it is exclusive

    def close(self) -> None:
        if self.listener is not None:
            self.listener.close()
            self.listener = None

    def close_if_empty(self) -> None:
        if self.member is None:
            self.close()


def serve(config: ServeConfig) -> int:
    """Run the service until it is told to stop. Returns the exit code."""
    configure_logging(config)
    raise_descriptor_limit()
    return asyncio.run(MemberSupervisor(config).run())


class MemberSupervisor:
    """Boots the members, replaces those that die, and handles signals, like Gunicorn's arbiter."""

    def __init__(self, config: ServeConfig) -> None:
        self._config = config
        # Members load the TLS files themselves. This finds a mistake before any boots.
        scheme = "https" if load_tls(config) else "http"
        self._port = None if config.port is None else SharedPort(config.host, config.port, scheme)
        self._slots = [MemberSlot() for _ in range(config.processes)]
        self._members: dict[int, MemberProcess] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._stop = asyncio.Event()
        self._restart = asyncio.Event()
        self._exit_code = 0
        self._boot_timeout_s: float | None = None
        self._status = Status(
            config.app, self._port.url if self._port else "", self._members.values()
        )

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        admin = self._open_admin()
        adopt_orphans()
        loop.add_signal_handler(signal.SIGCHLD, self._reap)
        loop.add_signal_handler(signal.SIGINT, self._stop.set)
        loop.add_signal_handler(signal.SIGTERM, self._stop.set)
        loop.add_signal_handler(signal.SIGHUP, self._restart.set)
        self._start_task(self._boot_and_serve())
        if self._config.reload:
            self._start_task(reload.watch(self._restart.set))
        await self._stop.wait()
        await self._shut_down()
        # The admin port closes last, so that an operator can watch the drain.
        if admin is not None:
            admin.close()
        # Ignore these signals from now on. Closing the loop would restore their default actions,
        # and a late one would then kill the supervisor and change its exit code.
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        for number in SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)
        return self._exit_code

    def _open_admin(self) -> AdminServer | None:
        if self._config.admin_port is None:
            return None
        listener = open_admin_port(self._config.admin_host, self._config.admin_port)
        admin = AdminServer(listener, self._status, self._config)
        url = url_of(*address_of(listener))
        log_event("admin", f"The status page is at {url}/", url=url)
        return admin

    async def _boot_and_serve(self) -> None:
        """Boot the first members, then begin a rolling restart whenever one is asked for."""
        # One member boots before the others, so that a broken app prints only one traceback.
        first, *others = self._slots
        began = monotonic()
        if not (
            await self._boot_member(first)
            and all(await asyncio.gather(*map(self._boot_member, others)))
        ):
            self._fail()
            return
        self._boot_timeout_s = max(HUNG_BOOT_FACTOR * (monotonic() - began), HUNG_BOOT_S)
        self._status.state = "serving"
        app, count = self._config.app, len(self._slots)
        if url := self._port and self._port.url:
            log_event("serving", f"Serving {app} on {url} with {count} member(s).", url=url)
        else:
            log_event("serving", f"Running the jobs of {app} with {count} member(s).")
        rolling = None
        while await self._restart.wait():
            self._restart.clear()
            if rolling is not None:
                # Cancel any restart that is under way: the members that it boots would run code
                # that is already out of date.
                rolling.cancel()
            rolling = self._start_task(self._rolling_restart())

    async def _rolling_restart(self) -> None:
        """Replace the members one at a time, and give up at the first that fails to boot."""
        log_event("restart_begun", "Rolling restart begun.")
        self._status.note_restart("begun")
        for slot in self._slots:
            if not await self._boot_member(slot):
                is_up = any(each.member for each in self._slots)
                left = "the members that are serving stay" if is_up else "no member is serving"
                message = f"Rolling restart abandoned: {left}."
                log_event("restart_abandoned", message, level=logging.ERROR)
                self._status.note_restart("abandoned")
                return
        log_event("restart_complete", "Rolling restart complete.")
        self._status.note_restart("complete")

    async def _boot_member(self, slot: MemberSlot) -> bool:
        """Give the slot a new member, and say whether that worked."""
        if installed_version() != VERSION:
            log_event("failed_boot", OTHER_VERSION, level=logging.ERROR)
            if not any(each.member for each in self._slots):
                self._fail()  # no member can boot again, but a service manager can start us afresh
            return False
        if slot.member is not None:  # it may have registered such a subsystem since it booted
            slot.is_exclusive = slot.member.is_exclusive
        if not slot.is_exclusive:
            return await self._boot_and_swap(slot)
        # The old member goes first. The socket stays open, so connections wait in its queue.
        async with slot.booting:
            slot.member = None
            for member in self._members.values():
                member.stop(RETIRE)
            if exits := [member.exited for member in self._members.values()]:
                await asyncio.wait(exits)
            await self._await_orphans(RUNTIME_SHUTDOWN_S)
            if not (has_booted := await self._boot_and_swap(slot)):
                self._keep_respawning(slot)
            return has_booted

    async def _boot_and_swap(self, slot: MemberSlot) -> bool:
        """Boot a member, give it the slot once it is ready, and retire the slot's old member.

        Returns whether that worked. If not, the old member goes on serving.
        """
        ledger = self._status.ledger
        try:
            member = MemberProcess(
                self._config, self._slots.index(slot), ledger, self._on_signalled
            )
        except OSError as error:
            _log.error("A member could not be started: %s", error)
            return False
        self._members[member.pid] = member
        try:
            done, _ = await asyncio.wait([member.booted], timeout=self._boot_timeout_s)
            if not done:
                message = f"Member {member.pid} is not ready after {self._boot_timeout_s:.0f} s."
                log_event("member_kill", message, level=logging.ERROR, member=member.pid)
                member.kill()
            if not await member.booted or member.exited.done():
                cause = f"{member.describe_exit()} before it was ready."
                ledger.note("failed_boot", member.pid, f"{cause} See the log.")
                if member.exited.result() != BOOT_FAILED:
                    log_event("failed_boot", cause, level=logging.ERROR, member=member.pid)
                return False
            old = slot.member
            # Two boots can race for a slot. If one that started later has already taken it, that
            # one stays, and this one is killed below.
            if old is None or old.started_at < member.started_at:
                check_free = not any(each.listener for each in self._slots)
                if self._port is not None and slot.listener is None:
                    slot.listener = self._port.open(check_free=check_free)
                slot.member, slot.is_exclusive = member, member.is_exclusive
                member.serve(slot.listener)
                log_event("member_serving", f"Member {member.pid} is serving.", member=member.pid)
                if old is not None:
                    self._retire(old, successor=member)
        except OSError as error:
            _log.error("The port could not be opened again: %s", error)
            return False
        finally:
            if not member.serving:
                member.kill()
        return True

    def _retire(self, old: MemberProcess, successor: MemberProcess) -> None:
        """Have a replaced member drain. After a rolling restart, it may also finish its jobs."""
        if old.was_signalled:
            old.stop(RETIRE)
            return
        # Only one member of a slot may stay for its jobs. Otherwise each restart could leave
        # another behind, with all its workers.
        for member in self._members.values():
            if member.slot == old.slot and member.may_finish_jobs:
                member.stop(RETIRE)
        must_hurry = self._config.reload or old.is_exclusive or successor.is_exclusive
        old.stop(RETIRE if must_hurry else HAND_OVER)

    async def _respawn(self, slot: MemberSlot) -> None:
        """Boot members for an empty slot, with exponential backoff, until it has one."""
        close_timer = asyncio.get_running_loop().call_later(
            EMPTY_SLOT_TIMEOUT_S, slot.close_if_empty
        )
        try:
            while slot.member is None:
                await asyncio.sleep(slot.backoff_s)
                slot.backoff_s = min(slot.backoff_s * 2 or FIRST_BACKOFF_S, MAX_BACKOFF_S)
                async with slot.booting:  # a restart may be filling it already
                    pass
                if slot.member is None and not await self._boot_member(slot) and not slot.member:
                    slot.close()
                    log_event("backoff", f"Trying again in {slot.backoff_s:g} s.")
        finally:
            close_timer.cancel()

    def _on_signalled(self, member: MemberProcess) -> None:
        """Replace a member that got SIGINT or SIGTERM. It serves until its successor is ready."""
        if member.may_finish_jobs:  # it has been replaced already, so it only has to hurry
            member.stop(RETIRE)
        slot = self._slots[member.slot]
        under_way = slot.replacement is not None and not slot.replacement.done()
        if slot.member is member and not (under_way or self._stop.is_set()):
            slot.replacement = self._start_task(self._boot_member(slot))

    def _reap(self) -> bool:
        """Reap every child process that has exited. Returns whether any child is left.

        As PID 1 or a subreaper, the supervisor also inherits orphans that are not members. Those
        are only reaped.
        """
        try:
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                if member := self._members.pop(pid, None):
                    member.handle_exit(status)
                    self._on_exit(member)
        except ChildProcessError:
            return False
        return True

    def _on_exit(self, member: MemberProcess) -> None:
        """Log a member's exit, and replace the member if its slot still needs one."""
        if not member.serving:
            # It never served, so `_boot_member`, which was waiting for it, reports the failure.
            return
        slot, code = self._slots[member.slot], member.exited.result()
        needed = slot.member is member and not self._stop.is_set()
        message = f"{member.describe_exit()}.{' Replacing it.' if needed else ''}"
        level = logging.ERROR if needed or code else logging.INFO
        log_event("member_exit", message, level=level, member=member.pid, exit_code=code)
        if needed or code:
            self._status.ledger.note("member_exit", member.pid, f"{member.describe_exit()}.")
        if needed:
            slot.member = None
            if asyncio.get_running_loop().time() - member.started_at > BACKOFF_RESET_S:
                slot.backoff_s = 0.0
            self._keep_respawning(slot)

    def _keep_respawning(self, slot: MemberSlot) -> None:
        if slot.respawning is None or slot.respawning.done():
            slot.respawning = self._start_task(self._respawn(slot))

    async def _await_orphans(self, seconds: float) -> None:
        """The workers of a member that was killed exit shortly after it. Wait to reap them."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._reap():
                    await asyncio.sleep(0.005)

    async def _shut_down(self) -> None:
        """Close the sockets, tell every member to stop, and wait until all have exited."""
        self._status.state = "stopping"
        if not self._exit_code:
            log_event("stopping", "Stopping.")
        for task in self._tasks:
            task.cancel()
        # Members hold their own copies of the sockets, so the port stays open until the last of
        # them stops accepting.
        if self._port is not None:
            self._port.close()
        for slot in self._slots:
            slot.close()
        for member in self._members.values():
            member.stop(STOP)
        await asyncio.gather(*(member.exited for member in self._members.values()))
        await self._await_orphans(ORPHAN_WAIT_S)
        if not self._exit_code:
            log_event("stopped", "Stopped.")

    def _start_task(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run `work` in the background. Shutdown cancels it, and its failure stops the service."""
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
