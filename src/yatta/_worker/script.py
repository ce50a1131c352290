"""Stands in for the host's `__main__`, and imports it only if a call needs something from it."""

from __future__ import annotations

import os
import sys
import threading
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any
from zipimport import zipimporter

from yatta._errors import MountError
from yatta._task_context import raise_if_interrupted
from yatta._wire import worker_state
from yatta._wire.specs import SCRIPT_MODULE, Script
from yatta._wire.values import describe
from yatta._worker import imports
from yatta._worker.pins import pins

_loading = threading.RLock()


class ScriptError(MountError):
    """The host's script failed to import.

    It has its own class so that it is not mistaken for an argument that failed to unpickle.
    """


def import_file(name: str, file: str) -> ModuleType:
    """Import a file as the module `name`, unless that module is loaded already."""
    if name in sys.modules:
        return sys.modules[name]
    loader = pins.loader_for(name, file)
    spec = spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


class _LazyScript(ModuleType):
    """A module that runs the script in its own namespace when a lookup there first fails."""

    __slots__ = ("_loaded",)

    def __init__(self, script: Script) -> None:
        super().__init__(SCRIPT_MODULE)
        self.__file__, self.__package__ = script.file, script.package
        self._loaded = False
        if script.is_zipped:
            self.__loader__ = zipimporter(os.path.dirname(script.file))

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):  # `inspect` and `warnings` probe every module for these
            _load(self)
        return super().__getattribute__(name)


def _load(module: _LazyScript) -> None:
    """Run the script once. If it fails, reset the module so that the next lookup tries again."""
    with _loading:
        if module._loaded:
            return
        module._loaded, blank, file = True, dict(vars(module)), str(module.__file__)
        try:
            with imports.uninterrupted(pinned=True):
                if isinstance(archive := module.__loader__, zipimporter):
                    name, _ = os.path.splitext(os.path.basename(file))
                    exec(archive.get_code(name), vars(module))
                else:
                    pins.loader_for(SCRIPT_MODULE, file).exec_module(module)
        except BaseException as error:
            module._loaded = False
            vars(module).clear()
            vars(module).update(blank)
            raise ScriptError(
                f"A worker had to import {file}, and that failed with {describe(error)} "
                'What the script does when run belongs under `if __name__ == "__main__":`.',
                graph_id="__main__",
            ) from error
        worker_state.give_to(module, "__main__")
    raise_if_interrupted()


def install(script: Script | None) -> None:
    """Replace the fork server's `__main__` with a lazy stand-in for the host's."""
    main = _LazyScript(script) if script else ModuleType("__main__")
    sys.modules["__main__"] = sys.modules[SCRIPT_MODULE] = main


def load() -> ModuleType:
    """Return `__main__`, running the host's script first if it has not run yet."""
    main = sys.modules["__main__"]
    if isinstance(main, _LazyScript):
        _load(main)
    return main
