"""Finds the Python that runs a fork server. `sys.executable` is not always one."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass

from yatta._errors import YattaError
from yatta._launch.interface import Origin
from yatta._platform import BOOTING_VARIABLE, has_proc, proc
from yatta._wire.specs import Inheritance

_VERSION = "{}.{}".format(*sys.version_info)
_ADVICE = (
    "Before the runtime starts, call multiprocessing.set_executable() with the path of a "
    f"Python {_VERSION} that can import Yatta and your handlers."
)
_CHECK_VERSION = (
    f"sys.version_info[:2] == {sys.version_info[:2]} "
    f"or sys.exit(sys.executable + ' is not Python {_VERSION}, as its host is.')"
)
_RUN = "from yatta._worker.fork_server import main; main(*map(int, sys.argv[1:3]), *sys.argv[3:5])"


@dataclass(frozen=True)
class Interpreter:
    path: str

    def fork_server_command(
        self, descriptors: tuple[int, int], origin: Origin, inheritance: Inheritance
    ) -> list[str]:
        if _is_frozen():
            # The host's flags and import path are for its bundle, which no Python can import from.
            flags, set_path = ["-P"], "sys.path += sys.argv[5:]"
        else:
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            set_path = "sys.path[:] = sys.argv[5:]"
        code = f"import sys; {_CHECK_VERSION}; {set_path}; {_RUN}"
        preload, inherited = " ".join(origin.preload), repr(tuple(inheritance))
        arguments = *map(str, descriptors), preload, inherited, *origin.path
        # `-u` makes output unbuffered, so that none is lost when a worker is killed.
        return [self.path, *flags, "-u", "-c", code, *arguments]


def find_interpreter() -> Interpreter:
    """The one given to `multiprocessing.set_executable`, or else the host's own."""
    if BOOTING_VARIABLE in os.environ:
        # Each copy of the program would go on to start another.
        raise YattaError(f"Yatta started this program as if it were a Python. {_ADVICE}")
    if chosen := _chosen_executable():
        if path := shutil.which(chosen):
            return Interpreter(os.path.abspath(path))
        raise YattaError(f"Workers cannot start: {chosen!r} is not a program. {_ADVICE}")
    if sys.executable and not _is_host_program(sys.executable):
        return Interpreter(sys.executable)
    if not _is_frozen():
        for prefix in (sys.exec_prefix, sys.base_exec_prefix):
            if path := shutil.which(os.path.join(prefix, "bin", f"python{_VERSION}")):
                return Interpreter(path)
    what = "this frozen program itself" if _is_frozen() else "not a Python"
    raise YattaError(
        f"Workers cannot start: sys.executable, {sys.executable!r}, is {what}. {_ADVICE}"
    )


def _chosen_executable() -> str | None:
    spawn = sys.modules.get("multiprocessing.spawn")  # `set_executable` imports it
    path = os.fsdecode((spawn and spawn.get_executable()) or "")
    # Until it is set, it holds whatever `sys.executable` was when that module was imported.
    if path in ("", sys.executable) or (_is_host_program(path) and _is_running(path)):
        return None
    return path


def _is_host_program(path: str) -> bool:
    """Whether this value of `sys.executable` names a program that only has Python inside it."""
    is_embedded = _is_frozen() or not sys.orig_argv or "uwsgi" in sys.modules
    return is_embedded and not re.fullmatch(r"python[\d.]*[dt]*", os.path.basename(path))


def _is_running(path: str) -> bool:
    return has_proc() and os.path.realpath(path) == os.path.realpath(proc("self/exe"))


def _is_frozen() -> bool:
    return bool(getattr(sys, "frozen", False))
