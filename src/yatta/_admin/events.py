"""The wording of the timeline's events. None has an exception's message, or a call's values."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from yatta._admin.counts import Counts
from yatta._admin.report import Data, name_of
from yatta._admin.text import listing
from yatta._admin.timeline import Level, TimelineEvent

SERVICE = "the service"

_BLAMES = {
    "crash": "crashed its worker",
    "kill": "would not stop",
    "memory_kill": "passed the memory limit",
}
_RESTARTS: dict[str, tuple[Level, str]] = {
    "begun": ("info", "A rolling restart has begun."),
    "complete": ("ok", "The rolling restart is complete."),
    "abandoned": ("critical", "The rolling restart was abandoned: a new member failed to boot."),
}
# The cause of a failed mount goes on, after this, with the exception's message.
_UP_TO_THE_TYPE = re.compile(r".*? could not be mounted: \w+")
_ENDING = re.compile(r"killed by \w+|exited with code \d+")
_SIGNATURE_FRAMES = 4
_FRAME = re.compile(r'^ *File ".*", line \d+, in .*\n', re.MULTILINE)


def of_incident(incident: Data, pool: str) -> TimelineEvent:
    """A worker's incident is about the handler at fault, if that is known, or else its pool."""
    kind = "memory_kill" if incident["is_over_memory"] else incident["kind"]
    text, stack = incident["cause"], incident["stack"]
    if kind == "failed_mount":
        found = _UP_TO_THE_TYPE.match(text)
        text = f"{found[0] if found else 'A subsystem could not be mounted'}. See the log."
        stack = "".join(reversed(_FRAME.findall(stack or ""))) or None
    variant = _crash_signature(text, stack or "") if kind == "crash" else None
    if incident["handler"] is None or kind not in _BLAMES:
        return TimelineEvent(kind, "pool", pool, text, "critical", stack, variant)
    name = name_of(incident)
    return TimelineEvent(
        kind, "handler", name, f"{name} {_BLAMES[kind]}. {text}", "critical", stack, variant
    )


def _crash_signature(cause: str, stack: str) -> tuple[object, ...]:
    """Two crashes are alike if the worker ended in the same way, at the same place."""
    crashed_thread = stack.partition("Current thread")[2].partition("\n\n")[0]
    return *_ENDING.findall(cause)[:1], *crashed_thread.split("\n")[1:_SIGNATURE_FRAMES]


def of_unlisted_incidents(kind: str) -> TimelineEvent:
    text = "More incidents came between two reports than a report can list. See the log."
    return TimelineEvent(kind, "service", SERVICE, text, "critical")


def of_member(kind: str, cause: str) -> TimelineEvent:
    return TimelineEvent(kind, "service", SERVICE, cause, "critical")


def of_restart(state: str, number: int) -> TimelineEvent:
    level, text = _RESTARTS[state]
    return TimelineEvent(f"restart_{state}", "service", SERVICE, text, level, variant=number)


def of_drain(pid: int, cut_short: Mapping[str, int]) -> TimelineEvent:
    text = f"The drain of member {pid} ran out, and cut short {listing(cut_short, 20)}."
    return TimelineEvent("drain_timeout", "member", f"member {pid}", text)


def of_failed_job(queue: str, job: Data) -> TimelineEvent:
    text = f"A job of {job['name']} failed for good, with {job['type'] or 'no recorded error'}."
    return TimelineEvent("job_failed", "jobs", queue, text, variant=(job["name"], job["type"]))


def of_unlisted_jobs(queue: str) -> TimelineEvent:
    text = "More jobs failed at once than the status can list. See `yatta jobs list`."
    return TimelineEvent("job_failed", "jobs", queue, text)


def of_timeout(name: str) -> TimelineEvent:
    return TimelineEvent("timeout", "handler", name, f"{name} ran past its deadline.")


def of_calls(name: str, change: Counts) -> Iterator[tuple[TimelineEvent, int]]:
    """What has gone wrong with a handler's calls since the last sample, and how often."""
    for type_name, times in change.exceptions.items():
        text = f"{name} raised {type_name}."
        yield TimelineEvent("error", "handler", name, text, variant=type_name), times
    if times := change.calls["timed_out"]:
        yield of_timeout(name), times
    if times := change.calls["shed"]:
        text = f"Calls to {name} were shed: they found no room in a queue, or expired in it."
        yield TimelineEvent("shed", "handler", name, text), times
