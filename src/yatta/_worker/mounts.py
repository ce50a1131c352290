"""Mounts subsystems, and finds the function that an order names."""

from __future__ import annotations

import importlib
import inspect
import logging
import pickle
from collections.abc import Callable
from types import ModuleType
from typing import Any

from yatta._errors import HandlerNotFoundError
from yatta._wire.specs import MountSpec, Target
from yatta._worker import script

Function = Callable[..., Any]

_log = logging.getLogger("yatta")


class Mount:
    """An imported subsystem. Its worker calls the hooks, which may be `async def`."""

    def __init__(self, spec: MountSpec) -> None:
        module = _import(spec)
        self.graph_id = spec.graph_id
        self.setup = (
            pickle.loads(spec.initializer) if spec.initializer else _hook(module, spec.setup)
        )
        self.teardown = _hook(module, spec.teardown)
        self.handlers = _handlers(module, hooks=(spec.setup, spec.teardown))

    def log_failed_teardown(self) -> None:
        _log.exception("The teardown of %s failed.", self.graph_id)


class Functions(dict[Target, Function]):
    """Each target is resolved once."""

    def __init__(self) -> None:
        super().__init__()
        self.mounts: dict[str, Mount] = {}

    def __missing__(self, target: Target) -> Function:
        graph_id, name, pickled = target
        if pickled is not None:
            function: Function = pickle.loads(pickled)
        elif name in (handlers := self.mounts[graph_id].handlers):
            function = handlers[name]
        else:  # the file changed since the first worker mounted it
            raise HandlerNotFoundError(
                f"{graph_id} no longer has {name!r}. Its handlers are: {', '.join(handlers)}."
            )
        self[target] = function
        return function

    def unmount(self, graph_id: str) -> Mount | None:
        self.clear()
        return self.mounts.pop(graph_id, None)


def initialize(authkey: bytes, initializer: bytes | None) -> None:
    """An executor's `setup`. The key comes first, since a manager's proxy connects as it loads."""
    import multiprocessing

    multiprocessing.current_process().authkey = authkey
    if initializer is not None:
        pickle.loads(initializer)()


def _import(spec: MountSpec) -> ModuleType:
    importlib.invalidate_caches()  # the file may be newer than this process
    for name in spec.preload:
        importlib.import_module(name)  # nothing to do, unless it failed in the template
    if spec.module is None:
        return ModuleType(spec.graph_id)
    if spec.module == "__main__":
        return script.load()
    if spec.file is None:
        return importlib.import_module(spec.module)
    return script.import_file(spec.module, spec.file)


def _hook(module: ModuleType, name: str | None) -> Function:
    if name is None:
        return lambda: None
    hook: Function = getattr(module, name)
    if not callable(hook):
        raise TypeError(f"{module.__name__}.{name} is named as a hook, but is not a function")
    return hook


def _handlers(module: ModuleType, hooks: tuple[str | None, ...]) -> dict[str, Function]:
    """The public functions that the module itself defines, and whatever `__all__` names."""
    found = {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_")
        and name not in hooks
        and inspect.isroutine(value)
        and getattr(value, "__module__", None) == module.__name__
    }
    listed = {name: getattr(module, name) for name in getattr(module, "__all__", ())}
    return found | {name: value for name, value in listed.items() if callable(value)}
