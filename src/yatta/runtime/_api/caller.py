"""The ways to make a call. A runtime has them, and so has each view from `options`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable
from typing import Any, Literal, ParamSpec, TypeVar, overload

from yatta.runtime._api.chunks import ChunkSize
from yatta.runtime._api.map import MapReader
from yatta.runtime._api.options import WithOptions
from yatta.runtime._api.reader import Reading
from yatta.runtime._api.stream import StreamReader
from yatta.runtime._submit.call import Call, discard
from yatta.runtime._submit.options import Options
from yatta.runtime._submit.router import Ref

P = ParamSpec("P")
T = TypeVar("T")
A = TypeVar("A")

Async = Coroutine[Any, Any, T]
Items = Iterable[A] | AsyncIterable[A]


class Caller(WithOptions["Caller"]):
    """Makes calls with one set of options."""

    def _view(self, options: Options) -> Caller:
        return Caller(self._lifecycle, options)

    async def execute(self, graph_id: str, handler: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a handler by name. The host need not import it."""
        call = self._lifecycle.call(_new(Ref, (graph_id, handler)), args, kwargs, self._options)
        del args, kwargs
        try:
            return await call
        finally:
            del call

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
        call = self._lifecycle.call(function, args, kwargs, self._options)
        del args, kwargs  # or they would wait in memory beside their pickle
        try:
            return await call
        finally:
            del call  # or an error's traceback would refer to it, and keep the caller in a cycle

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
        return self._lifecycle.call(function, args, kwargs, self._options)

    @overload
    def stream(self, function: Ref, /, *args: Any, **kwargs: Any) -> Reading[Any]: ...
    @overload
    def stream(
        self, function: Callable[P, Items[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Reading[T]: ...
    def stream(self, function: Any, /, *args: Any, **kwargs: Any) -> Reading[Any]:
        """Run a generator in a worker: `async with stream(...) as items`, then `async for`."""

        def dispatch(stream: StreamReader[Any]) -> Call:
            return self._lifecycle.call(
                function, args, kwargs, self._options.replace(stream=stream)
            )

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
        options, state = self._for_map(chunksize, ordered, return_exceptions)
        return Reading(MapReader(self._lifecycle, function, options, items, state))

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
                options = self._options.replace(slot=len(calls), is_counted=bool(calls))
                calls.append(self._lifecycle.call(function, args, kwargs, options))
            await asyncio.wait(calls)
            return list(map(Call.result, calls))
        finally:
            while calls:  # this also takes them out of reach of an error's traceback
                discard(calls.pop(0))


# Makes a `Ref` three times as fast as its own constructor, which is a Python function.
_new = tuple.__new__
