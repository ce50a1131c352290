"""The ways to make a call from a thread that blocks. They mirror those of `_api/caller.py`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, Literal, ParamSpec, TypeVar, overload

from yatta.runtime._api.caller import Async, Items
from yatta.runtime._api.chunks import ChunkSize
from yatta.runtime._api.options import WithOptions
from yatta.runtime._blocking.map import BlockingMap
from yatta.runtime._blocking.reader import BlockingReading
from yatta.runtime._blocking.stream import BlockingStream
from yatta.runtime._submit.call import Args, Kwargs
from yatta.runtime._submit.options import Options
from yatta.runtime._submit.router import Ref
from yatta.runtime._submit.thread_call import BlockingCall, ReportingCall

P = ParamSpec("P")
T = TypeVar("T")
A = TypeVar("A")


class BlockingCaller(WithOptions["BlockingCaller"]):
    """Makes calls with one set of options, from any thread but that of the runtime's loop."""

    def _view(self, options: Options) -> BlockingCaller:
        return BlockingCaller(self._lifecycle, options)

    def execute(self, graph_id: str, handler: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a handler by name. The host need not import it."""
        return self.run(Ref(graph_id, handler), *args, **kwargs)

    @overload
    def run(self, function: Ref, /, *args: Any, **kwargs: Any) -> Any: ...
    @overload
    def run(self, function: Callable[P, Async[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function in a worker. An exception that breaks the wait stops the work."""
        call = self._call(function, args, kwargs, self._options)
        del args, kwargs  # or they would wait in memory beside their pickle
        try:
            return call.result()
        except BaseException:
            call.cancel()
            del call  # or the exception's traceback would refer to it, and make a cycle
            raise

    @overload
    def submit(self, function: Ref, /, *args: Any, **kwargs: Any) -> Future[Any]: ...
    @overload
    def submit(
        self, function: Callable[P, Async[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]: ...
    @overload
    def submit(
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]: ...
    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Dispatch a call now, and raise now if it is refused. Cancelling the future stops it."""
        return self._call(function, args, kwargs, self._options)

    @overload
    def stream(self, function: Ref, /, *args: Any, **kwargs: Any) -> BlockingReading[Any]: ...
    @overload
    def stream(
        self, function: Callable[P, Items[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> BlockingReading[T]: ...
    def stream(self, function: Any, /, *args: Any, **kwargs: Any) -> BlockingReading[Any]:
        """Run a generator in a worker: `with stream(...) as items`, then `for`."""

        def dispatch(stream: BlockingStream[Any]) -> BlockingCall:
            return self._call(function, args, kwargs, self._options.replace(stream=stream))

        return BlockingReading(BlockingStream(dispatch))

    @overload
    def map(
        self,
        function: Ref,
        items: Iterable[Any],
        /,
        *,
        ordered: bool = ...,
        chunksize: ChunkSize = ...,
        return_exceptions: bool = ...,
    ) -> BlockingReading[Any]: ...
    @overload
    def map(
        self,
        function: Callable[[A], Async[T]],
        items: Iterable[A],
        /,
        *,
        ordered: bool = ...,
        chunksize: ChunkSize = ...,
        return_exceptions: Literal[False] = ...,
    ) -> BlockingReading[T]: ...
    @overload
    def map(
        self,
        function: Callable[[A], T],
        items: Iterable[A],
        /,
        *,
        ordered: bool = ...,
        chunksize: ChunkSize = ...,
        return_exceptions: Literal[False] = ...,
    ) -> BlockingReading[T]: ...
    @overload
    def map(
        self,
        function: Callable[[A], Async[T]],
        items: Iterable[A],
        /,
        *,
        ordered: bool = ...,
        chunksize: ChunkSize = ...,
        return_exceptions: bool,
    ) -> BlockingReading[T | Exception]: ...
    @overload
    def map(
        self,
        function: Callable[[A], T],
        items: Iterable[A],
        /,
        *,
        ordered: bool = ...,
        chunksize: ChunkSize = ...,
        return_exceptions: bool,
    ) -> BlockingReading[T | Exception]: ...
    def map(
        self,
        function: Any,
        items: Iterable[Any],
        /,
        *,
        ordered: bool = True,
        return_exceptions: bool = False,
        chunksize: ChunkSize = 1,
    ) -> BlockingReading[Any]:
        """Call a function on each item, lazily: `with map(...) as results`."""
        options, state = self._for_map(chunksize, ordered, return_exceptions)

        def dispatch(item: object, needs_task: bool) -> BlockingCall:
            return self._call(function, (item,), {}, options, needs_task)

        return BlockingReading(BlockingMap(dispatch, items, state))

    @overload
    def broadcast(self, function: Ref, /, *args: Any, **kwargs: Any) -> list[Any]: ...
    @overload
    def broadcast(
        self, function: Callable[P, Async[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]: ...
    @overload
    def broadcast(
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]: ...
    def broadcast(self, function: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a function once on each worker of its pool. If some fail, the rest still finish."""
        calls = [self._call(function, args, kwargs, self._options.replace(slot=0), True)]
        try:
            # Only the first call reveals which pool the function belongs to, and so its size.
            assert calls[0].task is not None
            for slot in range(1, len(calls[0].task.route.subsystem.pool.slots)):
                options = self._options.replace(slot=slot, is_counted=True)
                calls.append(self._call(function, args, kwargs, options))
            wait(calls)
            return list(map(BlockingCall.result, calls))
        finally:
            while calls:  # this also takes them out of reach of an error's traceback
                calls.pop(0).cancel()

    def _call(
        self,
        function: object,
        args: Args,
        kwargs: Kwargs,
        options: Options,
        needs_task: bool = False,
    ) -> BlockingCall:
        """Wait for the loop only if the call may be refused, or if the caller needs its task."""
        bridge = self._lifecycle.bridge
        session = bridge.session_for_call()
        kind = BlockingCall if options.on_progress is None else ReportingCall
        call = kind(session.inbox, function, args, kwargs, options)
        route = call.pack()
        if bridge.session is not session:  # pickling takes time, and the runtime has moved on
            return self._call(function, args, kwargs, options, needs_task)
        try:
            call.post(None if needs_task else route)
        except BaseException:
            del call  # or a refusal's traceback would refer to it, and make a cycle
            raise
        return call
