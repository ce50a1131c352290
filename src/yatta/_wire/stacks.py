"""Stacks as text, innermost frame first. They name files, lines and functions, and hold no values.

The body of a STACKS frame is JSON: pairs of a task's id and its stack. The id 0 stands for the
whole worker. The frame's own task id is 0 if it answers the host, or else that of an interrupted
task, which says where it was.
"""

from __future__ import annotations

import json
import re

MAX_CHARS = 8000  # of one stack

_OURS = re.compile(r'File ".*/yatta/_(worker|wire|batched)\b')
# Frames of the worker that only ever have a handler's above them.
_ENTRY = re.compile(
    r'/yatta/_worker/\w+\.py", line \d+ in (invoke|_run_items|_await|_run)$', re.MULTILINE
)


def encode(stacks: dict[int, str]) -> bytes:
    return json.dumps([(task_id, text[:MAX_CHARS]) for task_id, text in stacks.items()]).encode()


def decode(body: bytes) -> dict[int, str]:
    return {int(task_id): str(text) for task_id, text in json.loads(body)}


def handlers_first(dump: str) -> str:
    """Reorder what `faulthandler` wrote, so that idle threads come last and ours not at all."""

    def rank(section: str) -> int:
        if section.startswith("Fatal Python error"):
            return 0
        if _ENTRY.search(section):
            return 1 if section.startswith("Current thread") else 2
        return 3

    # A second dump follows the first with no blank line.
    sections = re.split(r"\n\n|\n(?=(?:Current t|T)hread 0x|Fatal Python error)", dump)
    kept = [each.strip("\n") for each in sections if "/yatta/_worker/stacks.py" not in each]
    return "\n\n".join(sorted(filter(None, kept), key=rank))


def handler_frames(dump: str) -> list[str]:
    """For each thread of a dump that is running a handler, the frames above Yatta's."""
    stacks = []
    for section in filter(_ENTRY.search, dump.split("\n\n")):
        _, *lines = section.split("\n")
        entry = next(index for index, line in enumerate(lines) if _ENTRY.search(line))
        stacks.append("".join(f"{line}\n" for line in lines[:entry] if not _OURS.search(line)))
    return stacks
