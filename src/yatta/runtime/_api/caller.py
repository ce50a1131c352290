"""The ways to make a call. A runtime has them, and so has each view from `options`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Callable, Coroutine, Hashable, Iterable
from dataclasses import replace
from typing import Any, Literal, Never, ParamSpec, TypeVar, overload

from yatta.runtime._api.chunked_map import ChunkedMapReader
from yatta.runtime._api.chunks import ChunkPacker, ChunkSize
from yatta.runtime._api.map import MapReader
from yatta.runtime._api.options import for_map, overridden
from yatta.runtime._api.reader import Reading
from yatta.runtime._api.stream import StreamReader
from yatta.runtime._control import RuntimeControl
from yatta.runtime._submit.call import Call, OnProgress, Options, discard
from yatta.runtime._submit.router import Ref

P = ParamSpec("P")
T = TypeVar("T")
A = TypeVar("A")

Async = Coroutine[Any, Any, T]
Items = Iterable[A] | AsyncIterable[A]


class Caller:
    """Makes calls with one set of options."""

    def __init__(self, control: RuntimeControl, options: Options) -> None:
        self._control = control
        self._options = options

    def options(
        self,
        *,
        timeout_ms: float | None = None,
        retries: int | None = None,
        key: Hashable | None = None,
        on_progress: OnProgress | None = None,
        priority: int | None = None,
        queue_timeout_ms: float | None = None,
        **unknown: Never,
    ) -> Caller:
        """A view with the same call methods. Calls with equal keys reach the same worker slot."""
        given = timeout_ms, retries, key, on_progress, priority, queue_timeout_ms
        return Caller(self._control, overridden(self._options, *given, {**unknown}))

    async def execute(self, graph_id: str, handler: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a handler by name. The host need not import it."""
        return await self._control.call(_new(Ref, (graph_id, handler)), args, kwargs, self._options)

    @overload
    async def run(self, function: Ref, /, *args: Any, **kwargs: Any) -> Any: ...
    @overload
    async def run(
        self, function: Callable[P, Async[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    async def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function in a worker. Cancelling the wait stops the work."""
        return await self._control.call(function, args, kwargs, self._options)

    @overload
    def submit(self, function: Ref, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]: ...
    @overload
    def submit(
        self, function: Callable[P, Async[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]: ...
    @overload
    def submit(
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]: ...
    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        """Dispatch a call now, and raise now if it is refused. Cancelling the future stops it."""
        return self._control.call(function, args, kwargs, self._options)

    @overload
    def stream(self, function: Ref, /, *args: Any, **kwargs: Any) -> Reading[Any]: ...
    @overload
    def stream(
        self, function: Callable[P, Items[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Reading[T]: ...
    def stream(self, function: Any, /, *args: Any, **kwargs: Any) -> Reading[Any]:
        """Run a generator in a worker: `async with stream(...) as items`, then `async for`."""

        def dispatch(stream: StreamReader[Any]) -> Call:
            return self._control.call(function, args, kwargs, replace(self._options, stream=stream))

        return Reading(StreamReader(dispatch))

    @overload
    def map(
        self,
        function: Ref,
        items: Items[Any],
        /,
        *,
        ordered: bool = ...,
        chunksize: ChunkSize = ...,
        return_exceptions: bool = ...,
    ) -> Reading[Any]: ...
    @overload
    def map(
        self,
        function: Callable[[A], Async[T]],
        items: Items[A],
        /,
        *,
        ordered: bool = ...,
        chunksize: ChunkSize = ...,
        return_exceptions: Literal[False] = ...,
    ) -> Reading[T]: ...
    @overload
    def map(
        self,
        function: Callable[[A], T],
        items: Items[A],
        /,
        *,
        ordered: bool = ...,
        chunksize: ChunkSize = ...,
        return_exceptions: Literal[False] = ...,
    ) -> Reading[T]: ...
    @overload
    def map(
        self,
        function: Callable[[A], Async[T]],
        items: Items[A],
        /,
        *,
        ordered: bool = ...,
        chunksize: ChunkSize = ...,
        return_exceptions: bool,
    ) -> Reading[T | Exception]: ...
    @overload
    def map(
        self,
        function: Callable[[A], T],
        items: Items[A],
        /,
        *,
        ordered: bool = ...,
        chunksize: ChunkSize = ...,
        return_exceptions: bool,
    ) -> Reading[T | Exception]: ...
    def map(
        self,
        function: Any,
        items: Any,
        /,
        *,
        ordered: bool = True,
        return_exceptions: bool = False,
        chunksize: ChunkSize = 1,
    ) -> Reading[Any]:
        """Call a function on each item, lazily: `async with map(...) as results`."""
        options = for_map(self._options, chunksize)

        def dispatch(item: object) -> Call:
            return self._control.call(function, (item,), {}, options)

        arguments = dispatch, self._control.room, items, ordered, return_exceptions
        if chunksize == 1:
            return Reading(MapReader(*arguments))
        packer = ChunkPacker(chunksize, self._control.settings.max_payload_bytes)
        return Reading(ChunkedMapReader(packer, *arguments))

    @overload
    async def broadcast(self, function: Ref, /, *args: Any, **kwargs: Any) -> list[Any]: ...
    @overload
    async def broadcast(
        self, function: Callable[P, Async[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]: ...
    @overload
    async def broadcast(
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]: ...
    async def broadcast(self, function: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a function once on each worker of its pool. If some fail, the rest still finish."""
        calls: list[Call] = []
        try:
            # Only the first call reveals which pool the function belongs to, and so its size.
            while not calls or len(calls) < len(calls[0].task.route.subsystem.pool.slots):
                options = replace(self._options, slot=len(calls), is_counted=bool(calls))
                calls.append(self._control.call(function, args, kwargs, options))
            await asyncio.wait(calls)
        finally:
            for call in calls:
                discard(call)
        return [call.result() for call in calls]


# Makes a `Ref` three times as fast as its own constructor, which is a Python function.
_new = tuple.__new__
