"""Pins the app's modules, so that all the workers of a pool run the same code.

The first worker to import one of them sends the host its compiled code. Later workers get that
from the host, and import it in place of whatever is on disk by then. runtime/_run/pins.py is the
host's side.
"""

from __future__ import annotations

import marshal
import os
import pickle
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from itertools import dropwhile
from types import CodeType, ModuleType

from yatta._wire import frames
from yatta._wire.specs import ModuleCode, MountRequest

Send = Callable[[int, bytes, int], None]

_NOT_THE_APP = (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)))
_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})


class Pins:
    """A finder on `sys.meta_path`. It notes every import, but applies pins only inside a scope.

    The scopes are `for_mount` and `for_task`. A handler's own imports come from disk, because it
    may have written those files itself.
    """

    def __init__(self) -> None:
        self.max_code_bytes = frames.SLACK_BYTES  # a larger module would not fit in a frame
        self._installed = False
        self._pinned: dict[str, ModuleCode] = {}
        self._loaded: dict[str, ModuleCode] = {}
        self._unreported: dict[str, ModuleCode] = {}  # read from disk, in the order of their ends
        self._left_by_failure: list[str] = []  # what the last mount imported, if it failed
        self._submodules: dict[str, dict[str, ModuleType]] = {}  # those that outlived their package
        self._scopes = 0
        self._mounting: MountRequest | None = None

    def install(self) -> None:
        if PathFinder in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
            self._installed = True

    def update(self, body: bytes) -> None:
        """Apply a PINS frame."""
        self._pinned.update((module.name, module) for module in pickle.loads(body))

    @contextmanager
    def for_task(self, send: Send, task_id: int) -> Iterator[None]:
        """Pin what is imported in this block, and report it to the host if the block succeeds."""
        self._scopes += 1
        try:
            yield
        finally:
            self._scopes -= 1
        unreported, self._unreported = self._unreported, {}
        for module in unreported.values():
            if len(module.code) < self.max_code_bytes:
                send(frames.MODULE_CODE, pickle.dumps(module), task_id)

    @contextmanager
    def for_mount(
        self, send: Send, request: MountRequest, in_use: Container[str]
    ) -> Iterator[None]:
        """The same for a mount. `in_use` holds the entrypoints of the other subsystems."""
        self._mounting = request
        evicted = {} if request.spec.module in in_use else self._evict_outdated(request, in_use)
        earlier = self._unreported.keys() - self._left_by_failure
        try:
            with self.for_task(send, 0):
                yield
            self._left_by_failure = []
        except BaseException:
            self._left_by_failure = [name for name in self._unreported if name not in earlier]
            for name, (module, code) in evicted.items():
                sys.modules[name], self._loaded[name] = module, code
                self._unreported.pop(name, None)
                _bind_to_parent(name, module)
            raise
        finally:
            self._mounting = None

    def loader_for(self, name: str, file: str) -> SourceFileLoader:
        if not self._installed:
            return SourceFileLoader(name, file)
        return PinningLoader(name, file, self._pin_of(name) if self._scopes else None, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if target is not None:  # a target means `importlib.reload`
            return None
        if self._scopes and (pin := self._pin_of(name)):
            return spec_from_file_location(name, pin.file, loader=self.loader_for(name, pin.file))
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                loader = spec.loader
                if type(loader) is SourceFileLoader and self._is_the_apps(name, loader.path):
                    spec.loader = self.loader_for(name, loader.path)
                return spec
        return None

    def _pin_of(self, name: str) -> ModuleCode | None:
        """A new registration reads its own modules from disk. It shares the others as they are."""
        request = self._mounting
        if request and request.is_first and (name in request.modules):
            return None
        return self._pinned.get(name)

    def _is_the_apps(self, name: str, file: str) -> bool:
        """Libraries are left out, but an entrypoint's package counts wherever it is installed."""
        entrypoint = self._mounting and self._mounting.spec.module
        if entrypoint and name.partition(".")[0] == entrypoint.partition(".")[0]:
            return True
        is_ours = file.startswith(tuple(folder + os.sep for folder in _NOT_THE_APP))
        return not is_ours and _INSTALL_FOLDERS.isdisjoint(file.split(os.sep))

    def on_loading(self, module: ModuleType) -> None:
        vars(module).update(self._submodules.pop(module.__name__, {}))

    def on_loaded(self, module: ModuleCode, from_disk: bool) -> None:
        self._loaded[module.name] = module
        if from_disk:
            self._unreported[module.name] = module

    def _evict_outdated(
        self, request: MountRequest, in_use: Container[str]
    ) -> dict[str, tuple[ModuleType, ModuleCode]]:
        """Forget the first module that has changed, and the later ones, which may refer to it."""
        names = dict.fromkeys((*request.modules, *self._left_by_failure))
        loaded = [name for name in names if name in self._loaded and name in sys.modules]
        evicted = {}
        for name in dropwhile(self._is_current, loaded):
            if name not in in_use and sys.modules[name] is not sys.modules["__main__"]:
                evicted[name] = sys.modules.pop(name), self._loaded.pop(name)
                self._unreported.pop(name, None)
                _bind_to_parent(name, None)
        for name in list(sys.modules) if evicted else ():
            package, _, child = name.rpartition(".")
            if package in evicted:
                self._submodules.setdefault(package, {})[child] = sys.modules[name]
        return evicted

    def _is_current(self, name: str) -> bool:
        loaded, pin = self._loaded[name], self._pin_of(name)
        try:
            wanted = PinningLoader(name, loaded.file, pin, self).get_code(name)
        except (OSError, SyntaxError, ValueError):
            return False
        return bool(wanted == marshal.loads(loaded.code))


class PinningLoader(SourceFileLoader):
    """Runs a module's pinned code, or else its file's, and says which code that was."""

    def __init__(
        self,
        name: str,
        file: str,
        pin: ModuleCode | None,
        pins: Pins,
    ) -> None:
        super().__init__(name, file)
        self._pin = pin
        self._pins = pins

    def get_code(self, fullname: str) -> CodeType | None:
        code = marshal.loads(self._pin.code) if self._pin else super().get_code(fullname)
        self._ran = self._pin or ModuleCode(self.name, self.path, marshal.dumps(code))
        return code

    def exec_module(self, module: ModuleType) -> None:
        self._pins.on_loading(module)
        super().exec_module(module)
        self._pins.on_loaded(self._ran, self._pin is None)

    # This keeps the frame out of tracebacks and warnings, as for importlib's own.
    exec_module.__code__ = exec_module.__code__.replace(
        co_filename=SourceFileLoader.exec_module.__code__.co_filename
    )


def _bind_to_parent(name: str, module: ModuleType | None) -> None:
    """Set or remove the attribute through which `from package import child` finds a module."""
    package, _, child = name.rpartition(".")
    if parent := sys.modules.get(package):
        if module is not None:
            setattr(parent, child, module)
        elif isinstance(vars(parent).get(child), ModuleType):
            delattr(parent, child)


pins = Pins()
