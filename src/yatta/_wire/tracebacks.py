"""Carries a traceback as plain values, and rebuilds it as the object that tools expect.

tblib does this by raising in a function of each name. That is some forty times slower, loses the
qualified names, and keeps the variables of whoever rebuilt it alive.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from types import FrameType, FunctionType, TracebackType

# A frame's module, file, function, qualified function, the function's first line, and its own line.
Location = tuple[str, str, str, str, int, int]

_MAX_FRAMES = 1000
# In a code object's table of locations: one instruction, which has a line but no columns.
_LINE_ONLY = 0xE8


def skip_worker_frames(trace: TracebackType | None) -> TracebackType | None:
    """Drop the worker's own frames that come before the handler's."""
    while (
        trace and trace.tb_next and trace.tb_frame.f_globals.get("__package__") == "yatta._worker"
    ):
        trace = trace.tb_next
    return trace


def locate(trace: TracebackType | None) -> list[Location]:
    """Where each frame was, outermost first. Of a very deep stack, the innermost are kept."""
    locations = []
    while trace:
        code, module = trace.tb_frame.f_code, str(trace.tb_frame.f_globals.get("__name__", ""))
        first = code.co_firstlineno
        line = max(trace.tb_lineno or first, 0)
        locations.append((module, code.co_filename, code.co_name, code.co_qualname, first, line))
        trace = trace.tb_next
    return locations[-_MAX_FRAMES:]


def rebuild(locations: list[Location]) -> TracebackType | None:
    """A real traceback, whose frames have no variables. No file is read or imported."""
    trace = None
    for location in reversed(locations):
        trace = TracebackType(trace, _frame_at(location), 0, location[-1])
    return trace


def _template() -> Iterator[None]:
    yield


@lru_cache(maxsize=2048)
def _frame_at(location: Location) -> FrameType:
    """Relabel an empty generator. Its frame has no caller, so it keeps nothing else alive."""
    module, file, name, qualified_name, first_line, line = location
    code = _template.__code__
    code = code.replace(
        co_filename=file,
        co_name=name,
        co_qualname=qualified_name,
        co_firstlineno=first_line,
        co_linetable=_line_table(line - first_line, len(code.co_code) // 2),
    )
    frame: FrameType = FunctionType(code, {"__name__": module})().gi_frame
    return frame


def _line_table(offset: int, instructions: int) -> bytes:
    """Put every instruction `offset` lines below the first, as CPython encodes that.

    The offset has its sign in the lowest bit, and is written six bits at a time.
    """
    table = [_LINE_ONLY]
    rest = abs(offset) << 1 | (offset < 0)
    while rest >= 64:
        table.append(64 | rest & 63)
        rest >>= 6
    return bytes([*table, rest, *[_LINE_ONLY, 0] * (instructions - 1)])
