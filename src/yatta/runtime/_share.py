"""`yatta.share`: pickles a value once, into a file that no process can change."""

from __future__ import annotations

import os
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from io import BufferedWriter, FileIO
from pickle import PickleBuffer
from typing import Any, TypeVar

from yatta import _platform
from yatta._errors import YattaError
from yatta._launch.interpreter import find_interpreter
from yatta._wire import arrays, by_value, segments, shared_buffers, values
from yatta._wire.by_value import ValuePickler
from yatta._wire.pickling import PROTOCOL, Pieces
from yatta._wire.segments import Segment, Shared
from yatta._wire.shared_buffers import SharedBuffer

T = TypeVar("T")

_MIN_FILE_BYTES = 1 << 16  # a smaller value is not worth a descriptor, and each worker copies it
_PROBE = "import ctypes; c = ctypes.CDLL(None); c.prctl(4, 0, 0, 0, 0); c.memfd_create(b'', 0)"


class _SharingPickler(ValuePickler):
    def reducer_override(self, value: Any) -> Any:
        if (reduced := arrays.reduce_to_view(value)) is not NotImplemented:
            return reduced
        return super().reducer_override(value)


def share(value: T, /) -> Shared[T]:
    """Copy a value into shared memory, so that it costs a call the same whatever its size.

    It is freed once its calls have ended and the result has been dropped or closed.
    """
    by_value.note_script()
    pieces, buffers, attachments = Pieces(), list[PickleBuffer](), list[object]()
    pickler = _SharingPickler(pieces, PROTOCOL, buffer_callback=buffers.append)
    pickler.attachments = attachments
    try:
        pickler.dump(value)
    except Exception as error:
        what = f"The value to share ({type(value).__name__})"
        raise values.cannot_cross(what, "pickled", error) from error
    layout = shared_buffers.lay_out([pieces, *([each.raw()] for each in buffers)])
    is_small = sum(map(len, layout)) < _MIN_FILE_BYTES
    contents = b"".join(layout) if is_small else _write(layout)
    segment = Segment(int.from_bytes(os.urandom(8)), contents, is_own=True)
    segment.attachments = attachments
    return segments.handle_for(segment, is_borrowed=False)


def _write(layout: list[Any]) -> SharedBuffer:
    with _new_file() as raw, BufferedWriter(raw) as file:
        file.writelines(layout)
        file.flush()
        _platform.seal(file.fileno())
        return SharedBuffer(os.dup(file.fileno()), is_counted=False)


def _new_file() -> FileIO:
    """It is never in /dev/shm, which a container limits to 64 MB."""
    if _platform.has_memfd() and _is_memfd_safe():
        with suppress(OSError):
            return _platform.memfd("share", can_be_sealed=True)
    return tempfile.TemporaryFile(buffering=0)


@cache
def _is_memfd_safe() -> bool:
    """A seccomp filter may kill whoever asks for one, so another process tries it first."""
    if not _platform.seccomp_filters():
        return True
    try:
        command = [find_interpreter().path, "-ISc", _PROBE]
        return subprocess.run(command, input=b"", capture_output=True, check=False).returncode == 0
    except (OSError, YattaError):
        return False
