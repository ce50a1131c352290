"""Keeps the code that a pool's workers first imported, for the workers that come later.

The host never runs this code. _worker/pins.py is the workers' side.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

from yatta._core.model import SubsystemState
from yatta._wire.specs import ModuleCode, MountRequest


class PinLog:
    """The modules of one pool, in the order in which they were reported.

    A module appears again if it had changed when its subsystem was registered again. A new worker
    gets the log piece by piece as it mounts, so each subsystem finds the versions that it had.
    """

    def __init__(self) -> None:
        self.modules: list[ModuleCode] = []
        self._names: set[str] = set()
        self._ends: WeakKeyDictionary[SubsystemState, int] = WeakKeyDictionary()
        self._by_entrypoint: dict[str | None, dict[str, None]] = {}

    def request(self, subsystem: SubsystemState) -> tuple[MountRequest, int]:
        """How to mount the subsystem, and how much of `modules` a worker must have by then."""
        names = self._by_entrypoint.get(subsystem.spec.module, {})
        request = MountRequest(subsystem.spec, subsystem not in self._ends, names)
        return request, self._ends.get(subsystem, len(self.modules))

    def on_mounted(self, subsystem: SubsystemState, modules: list[ModuleCode]) -> None:
        if subsystem not in self._ends:
            names = self._by_entrypoint.setdefault(subsystem.spec.module, {})
            for module in modules:
                names.pop(module.name, None)
                names[module.name] = None
                self._names.add(module.name)
            self.modules += modules
            self._ends[subsystem] = len(self.modules)

    def on_imported(self, module: ModuleCode) -> None:
        """A worker has imported the module of a task's function or argument."""
        if module.name not in self._names:
            self._names.add(module.name)
            self.modules.append(module)
