"""Applies a function to the items of an iterable, of any length, on the loop."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from yatta._errors import QueueFullError
from yatta.runtime._api.chunks import AUTO_CHUNK_S, ChunkPacker, PackedChunk
from yatta.runtime._api.map_state import ITEM_REFUSALS, MapState
from yatta.runtime._api.reader import Reader, raise_to_reader
from yatta.runtime._lifecycle import Lifecycle
from yatta.runtime._submit.item_call import ItemCall
from yatta.runtime._submit.loading import load
from yatta.runtime._submit.options import Options

T = TypeVar("T", covariant=True)


class MapReader(Reader[T]):
    """Opening it begins the work, and closing it cancels what is left."""

    _feeder: asyncio.Task[None]

    def __init__(
        self,
        lifecycle: Lifecycle,
        function: object,
        options: Options,
        items: Iterable[Any] | AsyncIterable[Any],
        state: MapState,
    ) -> None:
        if not isinstance(items, Iterable | AsyncIterable):
            raise TypeError(f"map() needs an iterable of items, not {type(items).__name__}")
        super().__init__()
        self._lifecycle = lifecycle
        self._function = function
        self._options = options
        self._items = items
        self._state = state
        self.ready = state.ready
        self._room: asyncio.Future[None] | None = None  # while the feeder waits for the window

    def open(self) -> None:
        self._enter()
        self._feeder = asyncio.create_task(self._feed())
        self._feeder.add_done_callback(lambda _: self._wake())

    async def close(self) -> None:
        self._leave()
        await asyncio.wait([self._feeder])

    async def next(self) -> T:
        state = self._state
        while not (state.ready or state.entries):
            if state.has_ended_call():
                self._wake_feeder()
                state.open_ended_calls()
            elif self._entered and self._feeder.done() and not state.running:
                raise state.take_failure_or(StopAsyncIteration())
            else:
                await self._wait()
        if state.ready:
            return state.ready.popleft()  # type: ignore[no-any-return]
        try:
            loaded = await load(state.entry_loader())
        except Exception as error:
            loaded = state.cannot_load(error)
        try:
            return state.take_entry(*loaded)  # type: ignore[no-any-return]
        except StopAsyncIteration as error:
            raise_to_reader(error)
        finally:
            del loaded  # or an error's traceback would refer to it, and make a cycle

    def _stop_work(self) -> None:
        self._feeder.cancel()
        self._state.stop()

    async def _feed(self) -> None:
        try:
            await (self._start_chunks(p) if (p := self._state.packer) else self._start_items())
        except Exception as error:
            self._state.failure = None if self._left else error
        except asyncio.CancelledError:
            if not self._left:
                reason = "The iterable of map() was cancelled before its end."
                self._state.failure = RuntimeError(reason)
            raise

    async def _start_items(self) -> None:
        if isinstance(self._items, AsyncIterable):
            async for item in self._items:
                while not self._start(item):
                    await self._lifecycle.room()
                if self._state.is_full():
                    await self._wait_for_room()
        else:
            for item in self._items:
                while not self._start(item):
                    await self._lifecycle.room()
                if self._state.is_full():
                    await self._wait_for_room()

    async def _start_chunks(self, packer: ChunkPacker) -> None:
        try:
            if isinstance(self._items, AsyncIterable):
                await self._fill_async(packer, self._items)
            else:
                rest = iter(self._items)
                while packer.fill(rest):
                    await self._send_rest(packer)
                    await asyncio.sleep(0)  # a window of chunks would stall the loop
        except Exception:
            await self._send_rest(packer)  # the results before an error of the iterable come first
            raise
        await self._send_rest(packer)

    async def _fill_async(self, packer: ChunkPacker, items: AsyncIterable[Any]) -> None:
        async for item in items:
            if packer.is_auto and not packer.filling.entries:
                # If the iterable makes us wait, what it has given so far does not.
                asyncio.get_running_loop().call_soon(self._send_if_filling, packer, packer.filling)
            packer.add([item])
            if packer.is_full:
                await self._send_rest(packer)
            elif self._state.is_full():
                await self._wait_for_room()

    async def _send_rest(self, packer: ChunkPacker) -> None:
        while packer.filling.entries and not self._start(packer.filling.entries):
            await self._lifecycle.room()
        await self._wait_for_room()

    def _send_if_filling(self, packer: ChunkPacker, chunk: PackedChunk) -> None:
        if chunk is packer.filling and not self._left:
            with suppress(Exception):  # the feeder will meet the same refusal, and report it
                if not self._start(chunk.entries):
                    loop = asyncio.get_running_loop()
                    loop.call_later(AUTO_CHUNK_S, self._send_if_filling, packer, chunk)

    def _start(self, item: object) -> bool:
        """Make a call. False means that a queue is full."""
        if self._left:  # the iterable swallowed the cancellation, as `wait_for` can
            raise asyncio.CancelledError
        call = ItemCall(self._on_end)
        try:
            self._lifecycle.call(self._function, (item,), {}, self._options, call)
        except QueueFullError:
            return False
        except ITEM_REFUSALS as error:
            self._state.add(refused := ItemCall(self._on_end), None)
            refused.set_exception(error)
            del refused  # the error's traceback refers to this frame
        else:
            self._state.add(call, call.task.route)
        return True

    async def _wait_for_room(self) -> None:
        while self._state.is_full():
            self._room = asyncio.get_running_loop().create_future()
            await self._room
            self._state.window.resize()

    def _on_end(self, call: ItemCall) -> None:
        self._state.note_end(call)
        if self._room is not None:
            self._wake_feeder()
        if self._waiter is not None:
            self._wake()

    def _wake_feeder(self) -> None:
        room, self._room = self._room, None
        if room is not None and not room.done():
            room.set_result(None)
