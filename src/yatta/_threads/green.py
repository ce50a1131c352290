"""Lets Yatta's threads and gevent's greenlets work together. It never imports gevent first.

Monkey-patching turns threads into greenlets. But the loop that supervises needs a real thread, or a
busy greenlet would put off every deadline. So that thread uses what gevent has replaced, and
reaches a greenlet only through its *hub*, the scheduler of the greenlet's thread.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any

_main_hub: Any = None


def is_patched(module: str = "threading") -> bool:
    return "gevent.monkey" in sys.modules and module in _replaced()


def unpatched(module: ModuleType) -> Any:
    """The module as it was before any monkey-patching."""
    if not is_patched(module.__name__):
        return module
    copy = ModuleType(module.__name__)
    vars(copy).update(vars(module) | _replaced()[module.__name__])
    return copy


def unpatched_subprocess() -> Any:
    """gevent's `Popen` works only on the main thread, and its patches break the standard one."""
    if is_patched("subprocess") or is_patched("os"):
        return _second_subprocess()
    return importlib.import_module("subprocess")


@cache
def _second_subprocess() -> ModuleType:
    spec = importlib.util.find_spec("subprocess")
    assert spec is not None
    assert spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    vars(module)["os"] = unpatched(sys.modules["os"])
    return module


def _replaced() -> dict[str, dict[str, Any]]:
    return getattr(sys.modules["gevent.monkey"], "saved", {})


def _own_hub() -> Any:
    hubs = sys.modules.get("gevent._hub_local")
    return hubs and hubs.get_hub_if_exists()


def is_greenlet() -> bool:
    """Whether the caller shares its thread with other greenlets, and can let them run."""
    if not is_patched() or (hub := _own_hub()) is None:
        return False
    return sys.modules["gevent"].getcurrent() is not hub


def end_thread() -> None:
    """Close the descriptors of the hub that a user's code may have made on this thread."""
    if (hub := _own_hub()) is not None:
        hub.destroy(destroy_loop=True)


def note_hub() -> Any:
    """The caller's hub. That of the main thread is remembered, for `spawn`."""
    global _main_hub
    hub = sys.modules["gevent"].get_hub()
    if hub.main_hub:
        _main_hub = hub
    return hub


def spawn(function: Callable[[], None]) -> bool:
    """Any thread: run it in a greenlet of the main thread. False if that is not known to be one."""
    if _main_hub is None or _main_hub.loop is None:
        return False
    _main_hub.loop.run_callback_threadsafe(sys.modules["gevent"].spawn, function)
    return True


class Handoff:
    """Lets another thread call into the hub of the thread that made this.

    Until it is closed the hub expects that, and so does not conclude that it would wait for ever.
    """

    def __init__(self) -> None:
        self._loop = note_hub().loop
        self._keep_alive = self._loop.async_()
        self._keep_alive.start(lambda: None)

    def call(self, function: Callable[..., object], *args: object) -> None:
        with suppress(ValueError, AttributeError):  # the hub's thread has ended
            self._loop.run_callback_threadsafe(function, *args)

    def close(self) -> None:
        """On the hub's thread."""
        keep_alive, self._keep_alive = self._keep_alive, None
        if keep_alive is not None:
            keep_alive.close()


class GreenSleeper:
    """Stands in for the held lock on which a thread sleeps until another releases it."""

    def __init__(self) -> None:
        self._woken = importlib.import_module("gevent.event").Event()
        self._handoff = Handoff()
        self._is_locked = True

    def acquire(self, timeout: float) -> None:
        try:
            self._woken.wait(None if timeout < 0 else timeout)
        finally:
            self._handoff.close()

    def locked(self) -> bool:
        return self._is_locked

    def release(self) -> None:
        self._is_locked = False
        self._handoff.call(self._woken.set)


class GreenWaiters(list[Any]):
    """A future's `_waiters`. Those of `wait` and `as_completed` are told on their own thread."""

    def append(self, waiter: Any) -> None:
        super().append(_RelayedWaiter(waiter) if hasattr(waiter, "event") else waiter)

    def remove(self, waiter: Any) -> None:
        (relayed,) = (each for each in self if getattr(each, "waiter", None) is waiter)
        relayed.handoff.close()
        super().remove(relayed)


class _RelayedWaiter:
    def __init__(self, waiter: Any) -> None:
        self.waiter = waiter
        self.handoff = Handoff()

    def add_result(self, future: object) -> None:
        self.handoff.call(self._tell, "add_result", future)

    def add_exception(self, future: object) -> None:
        self.handoff.call(self._tell, "add_exception", future)

    def add_cancelled(self, future: object) -> None:
        self.handoff.call(self._tell, "add_cancelled", future)

    def _tell(self, method: str, future: object) -> None:
        self.handoff.close()
        getattr(self.waiter, method)(future)
