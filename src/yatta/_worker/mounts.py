"""Mounts and unmounts subsystems.

To mount a subsystem is to import its module and call its `setup` hook. To unmount it is to call its
`teardown` hook and forget its handlers.
"""

from __future__ import annotations

import importlib
import logging
import pickle
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from contextvars import Context
from types import ModuleType

from yatta._wire import frames
from yatta._wire.handlers import Function, as_batched, find_handlers
from yatta._wire.specs import MountRequest, MountSpec
from yatta._worker import jobs, script
from yatta._worker.calls import Codec
from yatta._worker.channel import Channel
from yatta._worker.pins import pins
from yatta._worker.variables import BaseVariables

_log = logging.getLogger("yatta")


class Mount:
    """An imported subsystem: its handlers, and its hooks, which may be `async def`."""

    def __init__(self, spec: MountSpec, context: Context) -> None:
        module = _import(spec)
        self.graph_id = spec.graph_id
        self.entrypoint = spec.module or ""
        self.context = context  # both hooks run in it, so `teardown` can reset what `setup` set
        self.setup = (
            pickle.loads(spec.initializer) if spec.initializer else _find_hook(module, spec.setup)
        )
        self.teardown = _find_hook(module, spec.teardown)
        self.handlers = find_handlers(module, hooks=(spec.setup, spec.teardown))


class MountManager:
    """Handles MOUNT and UNMOUNT frames, and the teardown at exit, for both kinds of worker.

    The two kinds differ in how they call a hook, so each brings its own `call_hook`. A many-task
    worker's returns an awaitable. A one-task worker's runs the hook to its end and returns None.
    The methods here then never suspend, so that worker runs them without an event loop.
    """

    def __init__(
        self,
        channel: Channel,
        codec: Codec,
        variables: BaseVariables,
        call_hook: Callable[[Function, Context], Awaitable[None] | None],
    ) -> None:
        self._channel = channel
        self._codec = codec
        self._functions = codec.functions
        self._mounts: dict[str, Mount] = {}
        self._variables = variables
        self._entrypoints = Counter[str]()
        self._call_hook = call_hook
        self.on_mounted: Callable[[], None] = lambda: None  # called before the host is told

    async def mount(self, body: bytes) -> None:
        """Import a subsystem and call its setup. Answer with its handlers, or with the error."""
        request: MountRequest = pickle.loads(body)
        before = self._variables.context
        context = before.copy()
        try:
            with pins.for_mount(self._channel.send, request, self._entrypoints):
                mount = context.run(Mount, request.spec, context)
                if (pending := self._call_hook(mount.setup, context)) is not None:
                    await pending
        except BaseException as error:
            _, packed = self._codec.error(error)
            self._channel.send(frames.MOUNT_FAILED, packed)
        else:
            self._mounts[mount.graph_id] = mount
            self._functions.handlers[mount.graph_id] = mount.handlers
            self._entrypoints[mount.entrypoint] += 1
            self._variables.keep_changes(before, context)
            self.on_mounted()
            batched = {name: as_batched(each) for name, each in mount.handlers.items()}
            answer = {name: each and tuple(each.options) for name, each in batched.items()}
            policies = jobs.policies_of(mount.graph_id, mount.handlers)
            self._channel.send(frames.MOUNTED, pickle.dumps((answer, policies)))

    async def unmount(self, body: bytes) -> None:
        """Tear a subsystem down, and answer with a MOUNTED frame that lists no handlers."""
        await self._tear_down(body.decode())
        self._channel.send(frames.MOUNTED, pickle.dumps(({}, {})))

    async def tear_down_all(self) -> None:
        """Tear down every subsystem, newest first. This is for a worker that is about to exit."""
        for graph_id in reversed(list(self._mounts)):
            await self._tear_down(graph_id)

    async def _tear_down(self, graph_id: str) -> None:
        self._functions.clear()  # it may hold functions of this subsystem
        if mount := self._mounts.pop(graph_id, None):
            del self._functions.handlers[graph_id]
            self._entrypoints[mount.entrypoint] -= 1
            if not self._entrypoints[mount.entrypoint]:
                del self._entrypoints[mount.entrypoint]
            try:
                if (pending := self._call_hook(mount.teardown, mount.context)) is not None:
                    await pending
            except BaseException:
                _log.exception("The teardown of %s failed.", graph_id)


def _import(spec: MountSpec) -> ModuleType:
    if spec.module is not None and spec.module not in sys.modules:
        importlib.invalidate_caches()  # the file may be newer than this process
    for name in spec.preload:
        importlib.import_module(name)  # already loaded, unless it failed in the fork server
    if spec.module is None:
        return ModuleType(spec.graph_id)
    if spec.module == "__main__":
        return script.load()
    if spec.file is None:
        return importlib.import_module(spec.module)
    return script.import_file(spec.module, spec.file)


def _find_hook(module: ModuleType, name: str | None) -> Function:
    if name is None:
        return lambda: None
    hook: Function = getattr(module, name)
    if not callable(hook):
        raise TypeError(f"{module.__name__}.{name} is named as a hook, but is not a function")
    return hook
