"""Stands in for the host's `__main__`, and imports it only if a call needs something from it."""

from __future__ import annotations

import sys
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any

from yatta._errors import MountError
from yatta._wire.specs import SCRIPT_MODULE, Script
from yatta._wire.values import describe


class ScriptError(MountError):
    """Kept apart so that it is not mistaken for an argument that failed to unpickle."""


def import_file(name: str, file: str, package: str | None = None) -> ModuleType:
    if name in sys.modules:
        return sys.modules[name]
    loader = SourceFileLoader(name, file)
    spec = spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    if package:
        module.__package__, module.__spec__ = package, None  # for its relative imports
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


class _LazyScript(ModuleType):
    def __init__(self, script: Script | None) -> None:
        super().__init__("__main__")
        self.__script = script

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `inspect` and `warnings` probe every module for these
            raise AttributeError(name)
        return getattr(self.__load__(), name)

    def __load__(self) -> ModuleType:
        script = self.__script
        if script is None:
            raise AttributeError("an interactive __main__ cannot be imported by a worker")
        try:
            return import_file(SCRIPT_MODULE, script.file, script.package)
        except (Exception, SystemExit) as error:
            raise ScriptError(
                f"A worker had to import {script.file}, and that failed with {describe(error)} "
                'What the script does when run belongs under `if __name__ == "__main__":`.',
                graph_id="__main__",
            ) from error


def install(script: Script | None) -> None:
    sys.modules["__main__"] = _LazyScript(script)


def load() -> ModuleType:
    main = sys.modules["__main__"]
    return main.__load__() if isinstance(main, _LazyScript) else main
