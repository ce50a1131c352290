"""Works out, without importing it, the name under which workers should import an entrypoint."""

from __future__ import annotations

import hashlib
import os
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any
from zipimport import zipimporter

from yatta._errors import MountError
from yatta._launch.interface import Origin
from yatta._platform import frames_by_thread
from yatta._wire.script_names import script_file
from yatta._wire.specs import SCRIPT_MODULE, MountSpec, Script
from yatta.runtime._config.subsystem import Subsystem

# These run a script under the name "__main__", but stay in `sys.modules` under it themselves.
_PROFILERS = ("cProfile", "profile", "trace")


class _ProfiledScript:
    """Serves as the module of a namespace that has none. A real module makes its own."""

    __spec__ = __package__ = __loader__ = None

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


def adopt_profiled_script() -> None:
    """Under a profiler, make `__main__` the script, so that pickle can find what it defines."""
    profiler = sys.modules["__main__"]
    if getattr(vars(profiler).get("__spec__"), "name", None) not in _PROFILERS:
        return
    for top in frames_by_thread().values():
        for frame, _ in traceback.walk_stack(top):
            namespace = frame.f_globals
            if namespace.get("__name__") == "__main__" and namespace is not vars(profiler):
                script: Any = _ProfiledScript(namespace)
                sys.modules["__main__"] = sys.modules[SCRIPT_MODULE] = script
                return


def host_script() -> Script | None:
    adopt_profiled_script()
    main = sys.modules["__main__"]
    if not (file := script_file()):
        return None
    is_zipped = isinstance(vars(main).get("__loader__"), zipimporter)
    # Workers know the script by this name, and so do the pickles of its classes that they return.
    sys.modules.setdefault(SCRIPT_MODULE, main)
    return Script(os.path.abspath(file), main.__package__ or None, is_zipped)


def mount_spec(subsystem: Subsystem, origin: Origin) -> MountSpec:
    entrypoint = subsystem.entrypoint
    roots = [Path(origin.cwd, entry).resolve() for entry in origin.path]
    file = None
    if isinstance(entrypoint, ModuleType):
        module = entrypoint.__name__
        if "." not in module and _source_of(module, roots) is None:
            file = getattr(entrypoint, "__file__", None)
    elif isinstance(entrypoint, str) and "/" not in entrypoint and not entrypoint.endswith(".py"):
        module = entrypoint
    else:
        source = _existing_file(subsystem.name, Path(origin.cwd, entrypoint))
        if (real_name := _real_name(source, roots)) is not None:
            module = real_name
        else:
            file = str(source)
            module = f"{source.stem}_{hashlib.sha256(os.fsencode(file)).hexdigest()[:8]}"
    return MountSpec(
        subsystem.name, module, file, subsystem.setup, subsystem.teardown, origin.preload
    )


def _existing_file(graph_id: str, given: Path) -> Path:
    source = given / "__init__.py" if given.is_dir() else given
    if not source.is_file():
        raise MountError(
            f"{graph_id} could not be mounted: there is no file {str(source)!r}. "
            "A relative entrypoint starts from the working directory.",
            graph_id=graph_id,
        )
    return source.parent.resolve() / source.name


def _real_name(source: Path, roots: Sequence[Path]) -> str | None:
    """The name under which `import` finds this file, if there is one."""
    script = host_script()
    if script and not script.is_zipped and os.path.samefile(script.file, source):
        return "__main__"
    stem = source.parent if source.name == "__init__.py" else source.with_suffix("")
    ranks = []
    for root in roots:
        name = ".".join(stem.relative_to(root).parts) if root in stem.parents else None
        if name and _source_of(name, roots) == source:
            # Prefer a name that the host has imported, then one that does not start in the middle
            # of a package, then the shortest.
            in_package = (root / "__init__.py").exists()
            ranks.append((name not in sys.modules, in_package, name.count("."), name))
    *_, best = min(ranks, default=(None,))
    return best


def _source_of(name: str, roots: Sequence[Path]) -> Path | None:
    """The file that `import name` would load, which may belong to something else of that name."""
    parts = name.split(".")
    if parts[0] in sys.builtin_module_names:
        return None
    PathFinder.invalidate_caches()
    folders, spec = [str(root) for root in roots], None
    for part in parts:
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return None
        folders = list(spec.submodule_search_locations or ())
    return Path(spec.origin) if spec and spec.origin else None


def refuse_during_script_import() -> None:
    """Raise if a worker is importing the host's script, and the script is starting a runtime.

    Such a script has no `__main__` guard, and each worker would go on to start workers of its own.
    """
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_globals.get("__name__") == SCRIPT_MODULE and frame.f_code.co_name == "<module>":
            raise RuntimeError("it starts a runtime while it is being imported.")
        frame = frame.f_back
