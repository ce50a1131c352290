"""Finds the files that a process has left open, and writes out what they hold."""

from __future__ import annotations

import _io
import gc
import io
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from yatta._platform import libc

# Flushing these is enough. Any other stream, such as a `GzipFile`, may write a trailer on closing.
_PLAIN = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.BufferedRWPair
# These hold nothing to write out. Touching a reader would also wait for a thread that is reading.
_UNBUFFERED = _io._RawIOBase, io.BufferedReader, io.BytesIO, io.StringIO
# These are not streams, but Python closes them too when it exits.
_CONTAINERS = (
    ("zipfile", "ZipFile"),
    ("shelve", "Shelf"),
    ("wave", "Wave_write"),
    ("tempfile", "_TemporaryFileWrapper"),
)

_fflush = libc.fflush  # looked up once, in the fork server


def find() -> list[Any]:
    """The files among the objects that were made since `gc.freeze`: in a worker, its own."""
    containers = (getattr(sys.modules.get(module), name, None) for module, name in _CONTAINERS)
    # `io.IOBase` is an abstract class, which makes `issubclass` many times slower.
    bases = _io._IOBase, *(each for each in containers if isinstance(each, type))
    objects = gc.get_objects()
    kinds = {
        id(kind)
        for kind in {id(kind): kind for kind in map(type, objects)}.values()
        if issubclass(kind, bases) and not issubclass(kind, _UNBUFFERED)
    }
    return [each for each in objects if id(type(each)) in kinds] if kinds else []


def flush(files: Iterable[Any]) -> None:
    """Flush these files, and those of C's stdio."""
    for file in files:
        with suppress(Exception):  # it may be closed, or not be a stream
            if file.writable():
                file.flush()
    _fflush(None)


def finish(files: list[Any]) -> None:
    """Leave each file complete. One may write into another, so the outer kinds go first."""
    plain = [each for each in files if isinstance(each, _PLAIN)]
    flush(plain)
    for file in sorted((each for each in files if not isinstance(each, _PLAIN)), key=_depth):
        with suppress(Exception):
            if not isinstance(file, _io._IOBase) or file.writable():
                file.close()
    flush(plain)


def _depth(file: object) -> int:
    """Streams come before the containers that may hold them, and temporary files come last."""
    return (not isinstance(file, _io._IOBase)) + 2 * (type(file).__module__ == "tempfile")
