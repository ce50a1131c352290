"""The ways to make a call. A runtime has them, and so has each view from `options`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Never, ParamSpec, TypeVar, overload

from yatta._errors import RuntimeClosedError
from yatta.runtime import _checks as check
from yatta.runtime._router import Ref
from yatta.runtime._session import Options

P = ParamSpec("P")
T = TypeVar("T")


def refuse_closed(*_: object) -> Never:
    raise RuntimeClosedError(
        "The runtime is not running. Call it after `await runtime.start()` and before `shutdown`, "
        "or inside `async with runtime`."
    )


class Gate:
    """Where calls go: to the session, or to a refusal. Swapping it spares each call any checks."""

    __slots__ = ("call",)

    def __init__(self) -> None:
        self.call: Callable[[Any, tuple[Any, ...], dict[str, Any], Options], asyncio.Future[Any]]
        self.call = refuse_closed


class Caller:
    """Makes calls with one set of options."""

    def __init__(self, gate: Gate, options: Options) -> None:
        self._gate = gate
        self._options = options

    def options(
        self, *, timeout_ms: float | None = None, retries: int | None = None, **unknown: Never
    ) -> Caller:
        """A view with the same call methods. `timeout_ms=0` means no deadline."""
        check.no_others("options", {**unknown}, ["timeout_ms", "retries"])
        if timeout_ms is None:
            timeout_ms = self._options.timeout_ms
        else:
            check.duration("timeout_ms", timeout_ms)
        if retries is None:
            retries = self._options.retries
        else:
            check.count("retries", retries, 0)
        return Caller(self._gate, Options(timeout_ms, retries))

    async def execute(self, graph_id: str, handler: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a handler by name. The host need not import it."""
        return await self._gate.call(_new(Ref, (graph_id, handler)), args, kwargs, self._options)

    @overload
    async def run(self, function: Ref, /, *args: Any, **kwargs: Any) -> Any: ...
    @overload
    async def run(
        self, function: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    async def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function in a worker. Cancelling the wait stops the work."""
        return await self._gate.call(function, args, kwargs, self._options)

    @overload
    def submit(self, function: Ref, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]: ...
    @overload
    def submit(
        self, function: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]: ...
    @overload
    def submit(
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]: ...
    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        """Dispatch a call now, and raise now if it is refused. Cancelling the future stops it."""
        return self._gate.call(function, args, kwargs, self._options)


_new = tuple.__new__  # a NamedTuple's own constructor is a Python function, and three times slower
